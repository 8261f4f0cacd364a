/* States. */
#include "native.h"

#define MAX_CARRIED 256

static void destroy_state(PyObject *capsule)
{
    gpud_state *state = PyCapsule_GetPointer(capsule, STATE);
    WITHOUT_GIL(gpud_state_close(state));
    capsule_drop_owner(capsule);
}

static int to_state(PyObject *capsule, void *state)
{
    return (*(gpud_state **)state = PyCapsule_GetPointer(capsule, STATE)) != NULL;
}

static PyObject *state_open(PyObject *module, PyObject *args)
{
    PyObject *owner, *pairs;
    size_t rows;
    int wait;
    gpud_device_options options = {.size = sizeof options};
    if (!PyArg_ParseTuple(args, "OO!KpK", &owner, &PyTuple_Type, &pairs, &rows, &wait,
                          &options.timeout_us))
        return NULL;
    options.flags = wait ? 0 : GPUD_DEVICE_NO_WAIT;
    gpud_model *model = PyCapsule_GetPointer(owner, MODEL);
    const char *outputs[MAX_CARRIED], *inputs[MAX_CARRIED];
    Py_ssize_t count = PyTuple_Size(pairs);
    /* The library refuses a greater count before it reads any name. */
    for (Py_ssize_t i = 0; model && i < count && i < MAX_CARRIED; i++) {
        if (!PyArg_ParseTuple(PyTuple_GetItem(pairs, i), "ss", &outputs[i], &inputs[i]))
            return NULL;
    }
    if (!model)
        return NULL;
    gpud_state *state;
    gpud_error err;
    gpud_status status;
    WAITING(status,
            gpud_state_open(model, outputs, inputs, (size_t)count, rows, &options, &state, &err));
    PyObject *capsule =
        status ? raise_error(&err) : capsule_new(state, STATE, destroy_state, owner);
    if (!capsule)
        WITHOUT_GIL(gpud_state_close(state));
    return capsule;
}

static PyObject *state_copy(PyObject *module, PyObject *args)
{
    gpud_state *to, *from = NULL;
    if (!PyArg_ParseTuple(args, "O&|O&", to_state, &to, to_state, &from))
        return NULL;
    gpud_error err;
    gpud_status status;
    WAITING(status, from ? gpud_state_copy(to, from, &err) : gpud_state_reset(to, &err));
    return status ? raise_error(&err) : Py_NewRef(Py_None);
}

static PyObject *state_read(PyObject *module, PyObject *args)
{
    gpud_state *state;
    gpud_tensor value = {0};
    if (!PyArg_ParseTuple(args, "O&s", to_state, &state, &value.name))
        return NULL;
    gpud_error err;
    gpud_status status;
    WAITING(status, gpud_state_read(state, &value, &err));
    if (status) {
        gpud_free(value.data);
        return raise_error(&err);
    }
    PyObject *memory = memory_new(value.data, value.bytes, NULL);
    if (!memory)
        return NULL;
    return Py_BuildValue("iNN", value.dtype, shape_tuple(value.shape, value.rank), memory);
}

PyMethodDef state_functions[] = {
    {"state_open", state_open, METH_VARARGS},
    {"state_copy", state_copy, METH_VARARGS},
    {"state_read", state_read, METH_VARARGS},
    {0},
};
