/* Inference: blocking, and through a queue. */
#include "native.h"

#define QUEUE "gpud.queue"
#define CALL "gpud.call"

struct python_call {
    gpud_model *model;
    struct tensors inputs, outputs;
    gpud_call_options options;
    uint64_t version, seed;
};

struct queue {
    gpud_queue *queue;
    PyObject *running; /* A dictionary from each tag to its call, whose memory the library uses. */
};

/* `args` is (model, inputs, outputs, timeout_us, priority, state, seed). Release `call` even after
 * a failure. */
static bool prepare(struct python_call *call, PyObject *args)
{
    PyObject *model, *inputs, *outputs, *state, *seed;
    call->options = (gpud_call_options){.size = sizeof call->options, .version = &call->version};
    if (!PyArg_ParseTuple(args, "OOOKiOO", &model, &inputs, &outputs, &call->options.timeout_us,
                          &call->options.priority, &state, &seed))
        return false;
    call->options.state = state == Py_None ? NULL : PyCapsule_GetPointer(state, STATE);
    call->options.seed = seed == Py_None ? NULL : &call->seed;
    call->seed = seed == Py_None ? 0 : PyLong_AsUnsignedLongLongMask(seed);
    if (PyErr_Occurred())
        return false;
    call->model = PyCapsule_GetPointer(model, MODEL);
    return call->model && tensors_borrow(&call->inputs, inputs, call->model, false) &&
           tensors_borrow(&call->outputs, outputs, NULL, true);
}

static void release(struct python_call *call)
{
    tensors_release(&call->inputs);
    tensors_release(&call->outputs);
}

static PyObject *take_answer(struct python_call *call)
{
    return Py_BuildValue("NK", tensors_take_results(&call->outputs), call->version);
}

static PyObject *infer(PyObject *module, PyObject *args)
{
    struct python_call call = {0};
    PyObject *answer = NULL;
    if (prepare(&call, args)) {
        gpud_error err;
        gpud_status status;
        WAITING(status, gpud_infer(call.model, call.inputs.items, call.inputs.count,
                                   call.outputs.items, call.outputs.count, &call.options, &err));
        answer = status ? raise_error(&err) : take_answer(&call);
    }
    release(&call);
    return answer;
}

/* ---- Queues ---- */

static void close_queue(struct queue *queue)
{
    WITHOUT_GIL(gpud_queue_close(queue->queue));
    Py_XDECREF(queue->running);
    PyMem_Free(queue);
}

static void destroy_queue(PyObject *capsule)
{
    close_queue(PyCapsule_GetPointer(capsule, QUEUE));
    capsule_drop_owner(capsule);
}

static int to_queue(PyObject *capsule, void *queue)
{
    return (*(struct queue **)queue = PyCapsule_GetPointer(capsule, QUEUE)) != NULL;
}

static PyObject *queue_open(PyObject *module, PyObject *owner)
{
    gpud_client *client;
    if (!to_client(owner, &client))
        return NULL;
    struct queue *queue = PyMem_Calloc(1, sizeof *queue);
    if (!queue)
        return PyErr_NoMemory();
    gpud_error err;
    PyObject *capsule = NULL;
    if (gpud_queue_open(client, &queue->queue, &err) != GPUD_OK)
        raise_error(&err);
    else if ((queue->running = PyDict_New()))
        capsule = capsule_new(queue, QUEUE, destroy_queue, owner);
    if (capsule)
        return Py_BuildValue("Ni", capsule, gpud_queue_fd(queue->queue));
    close_queue(queue);
    return NULL;
}

static void destroy_call(PyObject *capsule)
{
    struct python_call *call = PyCapsule_GetPointer(capsule, CALL);
    release(call);
    PyMem_Free(call);
    capsule_drop_owner(capsule);
}

static bool start(struct queue *queue, PyObject *tag, PyObject *capsule, struct python_call *call)
{
    if (PyDict_SetItem(queue->running, tag, capsule) != 0)
        return false;
    gpud_error err;
    /* Not WAITING(): once started, the call needs its memory even if a handler has raised. */
    wait_begin();
    gpud_status status =
        gpud_submit(queue->queue, call->model, call->inputs.items, call->inputs.count,
                    call->outputs.items, call->outputs.count, &call->options, tag, &err);
    wait_end();
    if (status == GPUD_OK)
        return !PyErr_Occurred();
    PyDict_DelItem(queue->running, tag);
    raise_error(&err);
    return false;
}

static PyObject *submit(PyObject *module, PyObject *args)
{
    struct queue *queue;
    PyObject *tag, *request;
    if (!PyArg_ParseTuple(args, "O&OO!", to_queue, &queue, &tag, &PyTuple_Type, &request))
        return NULL;
    struct python_call *call = PyMem_Calloc(1, sizeof *call);
    if (!call)
        return PyErr_NoMemory();
    PyObject *capsule = capsule_new(call, CALL, destroy_call, request);
    if (!capsule) {
        PyMem_Free(call);
        return NULL;
    }
    bool started = prepare(call, request) && start(queue, tag, capsule, call);
    Py_DECREF(capsule);
    return started ? Py_NewRef(Py_None) : NULL;
}

static PyObject *collect(PyObject *module, PyObject *capsule)
{
    struct queue *queue;
    if (!to_queue(capsule, &queue))
        return NULL;
    void *tag;
    gpud_error err;
    gpud_status status;
    WITHOUT_GIL(status = gpud_collect(queue->queue, 0, &tag, &err));
    if (!tag)
        return status ? raise_error(&err) : Py_NewRef(Py_None);
    struct python_call *call = PyCapsule_GetPointer(PyDict_GetItem(queue->running, tag), CALL);
    PyObject *ended = Py_BuildValue("ON", tag, status ? make_error(&err) : take_answer(call));
    PyDict_DelItem(queue->running, tag);
    return ended;
}

static PyObject *cancel(PyObject *module, PyObject *args)
{
    struct queue *queue;
    PyObject *tag;
    if (!PyArg_ParseTuple(args, "O&O", to_queue, &queue, &tag))
        return NULL;
    gpud_status status;
    WITHOUT_GIL(status = gpud_cancel(queue->queue, tag, NULL));
    return PyBool_FromLong(status == GPUD_OK);
}

PyMethodDef call_functions[] = {
    {"infer", infer, METH_VARARGS},   {"queue_open", queue_open, METH_O},
    {"submit", submit, METH_VARARGS}, {"collect", collect, METH_O},
    {"cancel", cancel, METH_VARARGS}, {0},
};
