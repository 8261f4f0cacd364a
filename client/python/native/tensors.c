/* From Python's arrays to gpud_tensor, and back. */
#include "native.h"

#include <stdio.h>

static bool set_rank(gpud_tensor *tensor, Py_ssize_t rank)
{
    tensor->rank = (int32_t)rank;
    if (rank <= GPUD_MAX_RANK)
        return true;
    gpud_error err = {GPUD_INVALID};
    snprintf(err.message, sizeof err.message, "expected at most %d axes, got %zd", GPUD_MAX_RANK,
             rank);
    raise_error(&err);
    return false;
}

static bool borrow_array(PyObject *array, bool writable, gpud_tensor *tensor, Py_buffer *view)
{
    if (PyObject_GetBuffer(array, view, writable ? PyBUF_CONTIG : PyBUF_CONTIG_RO) != 0 ||
        !set_rank(tensor, view->ndim))
        return false;
    tensor->data = view->buf;
    tensor->bytes = (size_t)view->len;
    for (int axis = 0; axis < view->ndim; axis++)
        tensor->shape[axis] = view->shape[axis];
    return true;
}

static bool read_device_place(PyObject *place, gpud_tensor *tensor)
{
    PyObject *shape;
    if (!PyArg_ParseTuple(place, "KKO!", &tensor->device, &tensor->bytes, &PyTuple_Type, &shape) ||
        !set_rank(tensor, PyTuple_Size(shape)))
        return false;
    for (int axis = 0; axis < tensor->rank; axis++)
        tensor->shape[axis] = PyLong_AsLongLong(PyTuple_GetItem(shape, axis));
    return !PyErr_Occurred();
}

static bool read_description(PyObject *description, bool writable, gpud_tensor *tensor,
                             Py_buffer *view)
{
    PyObject *place;
    if (!PyArg_ParseTuple(description, "ziO", &tensor->name, &tensor->dtype, &place))
        return false;
    if (PyTuple_CheckExact(place))
        return read_device_place(place, tensor);
    return place == Py_None || borrow_array(place, writable, tensor, view);
}

bool tensors_borrow(struct tensors *tensors, PyObject *tuple, const gpud_model *model,
                    bool writable)
{
    Py_ssize_t count = PyTuple_Size(tuple);
    if (count < 0)
        return false;
    tensors->items = PyMem_Calloc((size_t)count, sizeof(gpud_tensor) + sizeof(Py_buffer));
    if (!tensors->items) {
        PyErr_NoMemory();
        return false;
    }
    tensors->count = (size_t)count;
    tensors->views = (Py_buffer *)(tensors->items + count);
    tensors->source = Py_NewRef(tuple);

    bool borrowed = true;
    for (size_t i = 0; borrowed && i < tensors->count; i++) {
        PyObject *item = PyTuple_GetItem(tuple, (Py_ssize_t)i);
        gpud_tensor *tensor = &tensors->items[i];
        if (PyTuple_CheckExact(item)) {
            borrowed = read_description(item, writable, tensor, &tensors->views[i]);
        } else if (item != Py_None) {
            const gpud_port *port = gpud_model_input(model, i);
            tensor->dtype = port ? port->dtype : GPUD_NO_DTYPE;
            borrowed = borrow_array(item, writable, tensor, &tensors->views[i]);
        }
    }
    return borrowed;
}

PyObject *shape_tuple(const int64_t *shape, int32_t rank)
{
    PyObject *tuple = PyTuple_New(rank);
    for (int axis = 0; tuple && axis < rank; axis++) {
        PyObject *size = PyLong_FromLongLong(shape[axis]);
        if (!size || PyTuple_SetItem(tuple, axis, size) != 0)
            Py_CLEAR(tuple);
    }
    return tuple;
}

static bool is_allocated(const struct tensors *tensors, size_t index)
{
    return tensors->items[index].data && !tensors->views[index].obj;
}

PyObject *tensors_take_results(struct tensors *outputs)
{
    PyObject *results = PyList_New((Py_ssize_t)outputs->count);
    for (size_t i = 0; results && i < outputs->count; i++) {
        gpud_tensor *output = &outputs->items[i];
        PyObject *memory = is_allocated(outputs, i) ? memory_new(output->data, output->bytes, NULL)
                                                    : Py_NewRef(Py_None);
        output->data = NULL;
        PyObject *result =
            Py_BuildValue("iNN", output->dtype, shape_tuple(output->shape, output->rank), memory);
        if (!result || PyList_SetItem(results, (Py_ssize_t)i, result) != 0)
            Py_CLEAR(results);
    }
    return results;
}

void tensors_release(struct tensors *tensors)
{
    for (size_t i = 0; i < tensors->count; i++) {
        if (is_allocated(tensors, i))
            gpud_free(tensors->items[i].data);
        PyBuffer_Release(&tensors->views[i]);
    }
    PyMem_Free(tensors->items);
    Py_XDECREF(tensors->source);
}
