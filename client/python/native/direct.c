/* Blocking calls whose arrays need no conversion, which is most of them. They are made here from
 * start to end, because the same steps take several microseconds in Python. Any other call gives
 * None before anything is sent, and model.py then converts its arguments or explains
 * the mistake. */
#include "native.h"

#define DIRECT "gpud.direct"
#define MAX_TENSORS 32

struct direct_port {
    PyObject *name, *dtype;
    const gpud_port *declared;
};

/* The capsule's owner keeps the model and these objects alive. */
struct direct {
    gpud_model *model;
    PyObject *array_type, *outputs_type;
    bool has_rows_first; /* Every input and output has its rows on its first axis. */
    size_t input_count, output_count;
    struct direct_port ports[MAX_TENSORS]; /* The inputs, and then the outputs. */
};

/* Only the first `count` entries of the arrays are set. */
struct direct_call {
    const struct direct *direct;
    bool is_single; /* The inputs came without their axis of rows. */
    size_t count;
    gpud_tensor tensors[MAX_TENSORS];
    Py_buffer views[MAX_TENSORS]; /* `obj` is NULL for an output that the library allocates. */
    const struct direct_port *ports[MAX_TENSORS];
};

static PyObject *dtype_name, *version_name;

bool direct_init(void)
{
    dtype_name = PyUnicode_InternFromString("dtype");
    version_name = dtype_name ? PyUnicode_InternFromString("version") : NULL;
    return version_name != NULL;
}

static void destroy_direct(PyObject *capsule)
{
    PyMem_Free(PyCapsule_GetPointer(capsule, DIRECT));
    capsule_drop_owner(capsule);
}

static PyObject *direct_open(PyObject *module, PyObject *args)
{
    struct direct made = {0};
    PyObject *model, *ports;
    int has_rows_first;
    if (!PyArg_ParseTuple(args, "OO!OOp", &model, &PyTuple_Type, &ports, &made.array_type,
                          &made.outputs_type, &has_rows_first) ||
        !(made.model = PyCapsule_GetPointer(model, MODEL)))
        return NULL;
    made.has_rows_first = has_rows_first;
    made.input_count = gpud_model_input_count(made.model);
    made.output_count = gpud_model_output_count(made.model);
    if (made.input_count + made.output_count > MAX_TENSORS)
        Py_RETURN_NONE;
    for (size_t i = 0; i < made.input_count + made.output_count; i++) {
        struct direct_port *port = &made.ports[i];
        PyObject *item = PyTuple_GetItem(ports, (Py_ssize_t)i);
        if (!item || !PyArg_ParseTuple(item, "UO", &port->name, &port->dtype))
            return NULL;
        port->declared = i < made.input_count ? gpud_model_input(made.model, i)
                                              : gpud_model_output(made.model, i - made.input_count);
    }
    struct direct *direct = PyMem_Malloc(sizeof *direct);
    if (!direct)
        return PyErr_NoMemory();
    *direct = made;
    PyObject *capsule = capsule_new(direct, DIRECT, destroy_direct, args);
    if (!capsule)
        PyMem_Free(direct);
    return capsule;
}

/* ---- Arguments ---- */

static bool begin(struct direct_call *call, PyObject *capsule)
{
    call->count = 0;
    call->is_single = false;
    call->direct = capsule == Py_None ? NULL : PyCapsule_GetPointer(capsule, DIRECT);
    return call->direct != NULL;
}

static bool is_array_for(const struct direct *direct, const struct direct_port *port,
                         PyObject *value)
{
    if ((PyObject *)Py_TYPE(value) != direct->array_type)
        return false;
    PyObject *dtype = PyObject_GetAttr(value, dtype_name);
    bool matches = dtype && PyObject_RichCompareBool(dtype, port->dtype, Py_EQ) == 1;
    Py_XDECREF(dtype);
    return matches;
}

/* `array` is NULL for an output that has no place. */
static bool add_tensor(struct direct_call *call, const struct direct_port *port, PyObject *array,
                       int flags)
{
    Py_buffer *view = &call->views[call->count];
    gpud_tensor *tensor = &call->tensors[call->count];
    *tensor = (gpud_tensor){port->declared->name, port->declared->dtype};
    view->obj = NULL;
    if (array) {
        if (!is_array_for(call->direct, port, array) || PyObject_GetBuffer(array, view, flags) != 0)
            return false;
        tensor->data = view->buf;
        tensor->bytes = (size_t)view->len;
    }
    call->ports[call->count++] = port;
    return true;
}

static bool add_input(struct direct_call *call, PyObject *array)
{
    size_t index = call->count;
    const struct direct_port *port = &call->direct->ports[index];
    if (!array || !add_tensor(call, port, array, PyBUF_CONTIG_RO))
        return false;
    const Py_buffer *view = &call->views[index];
    bool is_single = view->ndim + 1 == port->declared->rank;
    if (view->ndim > GPUD_MAX_RANK || (is_single && !call->direct->has_rows_first) ||
        (index > 0 && is_single != call->is_single))
        return false;
    call->is_single = is_single;
    gpud_tensor *tensor = &call->tensors[index];
    if (is_single)
        tensor->shape[tensor->rank++] = 1;
    for (int axis = 0; axis < view->ndim; axis++) {
        /* The general path words the error by the shape that was given. */
        if (is_single && port->declared->shape[axis + 1] != view->shape[axis])
            return false;
        tensor->shape[tensor->rank++] = view->shape[axis];
    }
    return true;
}

static bool add_all_outputs(struct direct_call *call)
{
    const struct direct *direct = call->direct;
    for (size_t i = 0; i < direct->output_count; i++)
        add_tensor(call, &direct->ports[direct->input_count + i], NULL, 0);
    return true;
}

static bool has_port(const struct direct_call *call, const struct direct_port *port)
{
    for (size_t i = 0; i < call->count; i++) {
        if (call->ports[i] == port)
            return true;
    }
    return false;
}

static bool add_output(struct direct_call *call, PyObject *name, PyObject *place)
{
    const struct direct *direct = call->direct;
    size_t end = direct->input_count + direct->output_count;
    if (!PyUnicode_CheckExact(name))
        return false;
    for (size_t i = direct->input_count; i < end; i++) {
        const struct direct_port *port = &direct->ports[i];
        if (name == port->name || PyUnicode_Compare(name, port->name) == 0)
            return !has_port(call, port) &&
                   add_tensor(call, port, place == Py_None ? NULL : place, PyBUF_CONTIG);
    }
    return false;
}

static bool add_wanted_outputs(struct direct_call *call, PyObject *wanted)
{
    if (wanted == Py_None)
        return add_all_outputs(call);
    PyObject *name, *place;
    bool added = PyDict_CheckExact(wanted) || PyList_CheckExact(wanted);
    if (PyDict_CheckExact(wanted)) {
        for (Py_ssize_t next = 0; added && PyDict_Next(wanted, &next, &name, &place);)
            added = add_output(call, name, place);
    } else {
        for (Py_ssize_t i = 0; added && i < PyList_Size(wanted); i++)
            added = add_output(call, PyList_GetItem(wanted, i), Py_None);
    }
    return added;
}

static void release(struct direct_call *call)
{
    for (size_t i = 0; i < call->count; i++) {
        if (call->views[i].obj)
            PyBuffer_Release(&call->views[i]);
        else
            gpud_free(call->tensors[i].data);
    }
}

static PyObject *decline(struct direct_call *call)
{
    PyErr_Clear();
    release(call);
    Py_RETURN_NONE;
}

/* ---- Running ---- */

static bool run(struct direct_call *call, const gpud_call_options *options)
{
    size_t inputs = call->direct->input_count;
    gpud_error err;
    gpud_status status;
    WAITING(status, gpud_infer(call->direct->model, call->tensors, inputs, call->tensors + inputs,
                               call->count - inputs, options, &err));
    if (status != GPUD_OK)
        raise_error(&err);
    return status == GPUD_OK;
}

static bool has_shape(const Py_buffer *view, const int64_t *shape, int32_t rank)
{
    bool same = view->ndim == rank;
    for (int axis = 0; same && axis < rank; axis++)
        same = view->shape[axis] == shape[axis];
    return same;
}

static PyObject *take_output(struct direct_call *call, size_t index)
{
    gpud_tensor *tensor = &call->tensors[index];
    const Py_buffer *place = &call->views[index];
    int32_t first = call->is_single && tensor->rank > 0 && tensor->shape[0] == 1;
    if (place->obj && has_shape(place, tensor->shape + first, tensor->rank - first))
        return Py_NewRef(place->obj);

    PyObject *memory =
        place->obj ? Py_NewRef(place->obj) : memory_new(tensor->data, tensor->bytes, NULL);
    tensor->data = NULL;
    PyObject *shape = memory ? shape_tuple(tensor->shape + first, tensor->rank - first) : NULL;
    PyObject *array = shape ? PyObject_CallFunctionObjArgs(call->direct->array_type, shape,
                                                           call->ports[index]->dtype, memory, NULL)
                            : NULL;
    Py_XDECREF(shape);
    Py_XDECREF(memory);
    return array;
}

static PyObject *take_by_position(struct direct_call *call)
{
    size_t first = call->direct->input_count;
    if (call->count == first + 1)
        return take_output(call, first);
    PyObject *arrays = PyTuple_New((Py_ssize_t)(call->count - first));
    for (size_t i = first; arrays && i < call->count; i++) {
        PyObject *array = take_output(call, i);
        if (!array || PyTuple_SetItem(arrays, (Py_ssize_t)(i - first), array) != 0)
            Py_CLEAR(arrays);
    }
    return arrays;
}

static PyObject *take_by_name(struct direct_call *call, uint64_t version)
{
    PyObject *number = PyLong_FromUnsignedLongLong(version);
    PyObject *outputs = number ? PyObject_CallNoArgs(call->direct->outputs_type) : NULL;
    if (outputs && PyObject_SetAttr(outputs, version_name, number) != 0)
        Py_CLEAR(outputs);
    Py_XDECREF(number);
    for (size_t i = call->direct->input_count; outputs && i < call->count; i++) {
        PyObject *array = take_output(call, i);
        if (!array || PyDict_SetItem(outputs, call->ports[i]->name, array) != 0)
            Py_CLEAR(outputs);
        Py_XDECREF(array);
    }
    return outputs;
}

static PyObject *direct_call(PyObject *module, PyObject *const *args, Py_ssize_t count)
{
    struct direct_call call;
    if (count != 2)
        return PyErr_Format(PyExc_TypeError, "expected 2 arguments, got %zd", count);
    bool fits =
        begin(&call, args[0]) && PyTuple_Size(args[1]) == (Py_ssize_t)call.direct->input_count;
    for (size_t i = 0; fits && i < call.direct->input_count; i++)
        fits = add_input(&call, PyTuple_GetItem(args[1], (Py_ssize_t)i));
    if (!fits || !add_all_outputs(&call))
        return decline(&call);
    PyObject *answer = run(&call, NULL) ? take_by_position(&call) : NULL;
    release(&call);
    return answer;
}

static PyObject *direct_infer(PyObject *module, PyObject *const *args, Py_ssize_t count)
{
    struct direct_call call;
    if (count != 5)
        return PyErr_Format(PyExc_TypeError, "expected 5 arguments, got %zd", count);
    uint64_t version = 0;
    gpud_call_options options = {.size = sizeof options,
                                 .timeout_us = PyLong_AsUnsignedLongLong(args[3]),
                                 .version = &version,
                                 .priority = (int32_t)PyLong_AsLong(args[4])};
    bool fits = begin(&call, args[0]) && !PyErr_Occurred() && PyDict_Check(args[1]) &&
                PyDict_Size(args[1]) == (Py_ssize_t)call.direct->input_count;
    for (size_t i = 0; fits && i < call.direct->input_count; i++)
        fits = add_input(&call, PyDict_GetItem(args[1], call.direct->ports[i].name));
    if (!fits || !add_wanted_outputs(&call, args[2]))
        return decline(&call);
    PyObject *answer = run(&call, &options) ? take_by_name(&call, version) : NULL;
    release(&call);
    return answer;
}

PyMethodDef direct_functions[] = {
    {"direct_open", direct_open, METH_VARARGS},
    {"direct_call", (PyCFunction)(void (*)(void))direct_call, METH_FASTCALL},
    {"direct_infer", (PyCFunction)(void (*)(void))direct_infer, METH_FASTCALL},
    {0},
};
