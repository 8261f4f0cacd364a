/* Memory that the library hands out: outputs, buffers and device tensors. */
#include "native.h"

struct memory {
    PyObject head;
    void *data;
    size_t bytes;
    PyObject *client; /* Of a buffer. */
};

static PyTypeObject *memory_type;

static void free_data(void *data, PyObject *client)
{
    if (!client) {
        gpud_free(data);
        return;
    }
    gpud_client *owner = PyCapsule_GetPointer(client, CLIENT);
    WITHOUT_GIL(gpud_buffer_free(owner, data, NULL));
}

static void destroy_memory(PyObject *object)
{
    struct memory *memory = (struct memory *)object;
    free_data(memory->data, memory->client);
    Py_XDECREF(memory->client);
    PyObject_Free(object);
    Py_DECREF((PyObject *)memory_type);
}

static int view_memory(PyObject *object, Py_buffer *view, int flags)
{
    struct memory *memory = (struct memory *)object;
    return PyBuffer_FillInfo(view, object, memory->data, (Py_ssize_t)memory->bytes, false, flags);
}

bool memory_init(void)
{
    PyType_Slot slots[] = {
        {Py_tp_dealloc, (void *)destroy_memory}, {Py_bf_getbuffer, (void *)view_memory}, {0}};
    PyType_Spec spec = {"gpud._native.Memory", sizeof(struct memory),
                        .flags = Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
    memory_type = (PyTypeObject *)PyType_FromSpec(&spec);
    return memory_type != NULL;
}

PyObject *memory_new(void *data, size_t bytes, PyObject *client)
{
    struct memory *memory = PyObject_New(struct memory, memory_type);
    if (!memory) {
        free_data(data, client);
        return NULL;
    }
    memory->data = data;
    memory->bytes = bytes;
    memory->client = Py_XNewRef(client);
    return &memory->head;
}

static PyObject *buffer_alloc(PyObject *module, PyObject *args)
{
    gpud_client *client;
    size_t bytes;
    if (!PyArg_ParseTuple(args, "O&K", to_client, &client, &bytes))
        return NULL;
    void *data;
    gpud_error err;
    gpud_status status;
    WAITING(status, gpud_buffer_alloc(client, bytes, &data, &err));
    if (status == GPUD_OK)
        return memory_new(data, bytes, PyTuple_GetItem(args, 0));
    WITHOUT_GIL(gpud_buffer_free(client, data, NULL));
    return raise_error(&err);
}

static PyObject *device_alloc(PyObject *module, PyObject *args)
{
    gpud_client *client;
    size_t bytes;
    int wait;
    gpud_device_options options = {.size = sizeof options};
    if (!PyArg_ParseTuple(args, "O&KpK", to_client, &client, &bytes, &wait, &options.timeout_us))
        return NULL;
    options.flags = wait ? 0 : GPUD_DEVICE_NO_WAIT;
    gpud_device_tensor tensor;
    gpud_error err;
    gpud_status status;
    WAITING(status, gpud_device_alloc(client, bytes, &options, &tensor, &err));
    if (status == GPUD_OK)
        return PyLong_FromUnsignedLongLong(tensor);
    WITHOUT_GIL(gpud_device_free(client, tensor, NULL));
    return raise_error(&err);
}

static PyObject *device_free(PyObject *module, PyObject *args)
{
    gpud_client *client;
    gpud_device_tensor tensor;
    if (!PyArg_ParseTuple(args, "O&K", to_client, &client, &tensor))
        return NULL;
    gpud_error err;
    gpud_status status;
    WAITING(status, gpud_device_free(client, tensor, &err));
    return status ? raise_error(&err) : Py_NewRef(Py_None);
}

static PyObject *device_copy(PyObject *args, bool upload)
{
    gpud_client *client;
    gpud_device_tensor tensor;
    Py_buffer view;
    if (!PyArg_ParseTuple(args, upload ? "O&Ky*" : "O&Kw*", to_client, &client, &tensor, &view))
        return NULL;
    size_t bytes = (size_t)view.len;
    gpud_error err;
    gpud_status status;
    WAITING(status, upload ? gpud_device_upload(client, tensor, 0, view.buf, bytes, NULL, &err)
                           : gpud_device_download(client, tensor, 0, view.buf, bytes, NULL, &err));
    PyBuffer_Release(&view);
    return status ? raise_error(&err) : Py_NewRef(Py_None);
}

static PyObject *device_upload(PyObject *module, PyObject *args)
{
    return device_copy(args, true);
}

static PyObject *device_download(PyObject *module, PyObject *args)
{
    return device_copy(args, false);
}

PyMethodDef memory_functions[] = {
    {"buffer_alloc", buffer_alloc, METH_VARARGS},
    {"device_alloc", device_alloc, METH_VARARGS},
    {"device_free", device_free, METH_VARARGS},
    {"device_upload", device_upload, METH_VARARGS},
    {"device_download", device_download, METH_VARARGS},
    {0},
};
