/* Clients, their reports, and opening, loading and unloading models. */
#include "native.h"

static void destroy_client(PyObject *capsule)
{
    gpud_client *client = PyCapsule_GetPointer(capsule, CLIENT);
    WITHOUT_GIL(gpud_close(client));
}

static PyObject *connect_to(PyObject *module, PyObject *args)
{
    const char *server;
    int shared_memory;
    gpud_connect_options options = {.size = sizeof options, .interrupted = wait_is_interrupted};
    if (!PyArg_ParseTuple(args, "zKzp", &server, &options.timeout_us, &options.token,
                          &shared_memory))
        return NULL;
    options.flags = shared_memory ? 0 : GPUD_CONNECT_NO_SHARED_MEMORY;
    gpud_client *client;
    gpud_error err;
    gpud_status status;
    WAITING(status, gpud_connect(server, &options, &client, &err));
    PyObject *capsule =
        status ? raise_error(&err) : capsule_new(client, CLIENT, destroy_client, NULL);
    if (!capsule)
        gpud_close(client);
    return capsule;
}

static PyObject *report(PyObject *module, PyObject *args)
{
    gpud_client *client;
    const char *topic;
    if (!PyArg_ParseTuple(args, "O&s", to_client, &client, &topic))
        return NULL;
    char *json;
    gpud_error err;
    gpud_status status;
    WAITING(status, gpud_report(client, topic, &json, &err));
    PyObject *text = status ? raise_error(&err) : PyUnicode_FromString(json);
    gpud_free(json);
    return text;
}

/* ---- Models ---- */

static void destroy_model(PyObject *capsule)
{
    gpud_model_close(PyCapsule_GetPointer(capsule, MODEL));
    capsule_drop_owner(capsule);
}

/* ONNX's number for the type. */
#define STRING_TYPE 8

static PyObject *list_ports(const gpud_model *model,
                            const gpud_port *(*port_at)(const gpud_model *model, size_t index))
{
    PyObject *ports = PyList_New(0);
    const gpud_port *port;
    for (size_t i = 0; ports && (port = port_at(model, i)); i++) {
        PyObject *shape =
            port->rank < 0 ? Py_NewRef(Py_None) : shape_tuple(port->shape, port->rank);
        PyObject *item = Py_BuildValue("siN", port->name,
                                       port->is_string ? STRING_TYPE : (int)port->dtype, shape);
        if (!item || PyList_Append(ports, item) != 0)
            Py_CLEAR(ports);
        Py_XDECREF(item);
    }
    return ports;
}

static PyObject *model_open(PyObject *module, PyObject *args)
{
    gpud_client *client;
    const char *name;
    gpud_model_options options = {.size = sizeof options};
    if (!PyArg_ParseTuple(args, "O&sK", to_client, &client, &name, &options.version))
        return NULL;
    gpud_model *model;
    gpud_error err;
    gpud_status status;
    WAITING(status, gpud_model_open(client, name, &options, &model, &err));
    PyObject *inputs = status ? raise_error(&err) : list_ports(model, gpud_model_input);
    PyObject *outputs = inputs ? list_ports(model, gpud_model_output) : NULL;
    PyObject *capsule =
        outputs ? capsule_new(model, MODEL, destroy_model, PyTuple_GetItem(args, 0)) : NULL;
    if (!capsule)
        gpud_model_close(model);
    return Py_BuildValue("NNNy", capsule, inputs, outputs,
                         capsule ? gpud_model_structure(model) : NULL);
}

static PyObject *string_code(PyObject *module, PyObject *args)
{
    const char *text;
    Py_ssize_t bytes;
    if (!PyArg_ParseTuple(args, "s#", &text, &bytes))
        return NULL;
    return PyLong_FromLongLong(gpud_string_code(text, (size_t)bytes));
}

static PyObject *model_string(PyObject *module, PyObject *args)
{
    PyObject *capsule;
    long long code;
    if (!PyArg_ParseTuple(args, "OL", &capsule, &code))
        return NULL;
    const gpud_model *model = PyCapsule_GetPointer(capsule, MODEL);
    return model ? Py_BuildValue("y", gpud_model_string(model, code)) : NULL;
}

/* ---- Loading ---- */

struct load {
    gpud_client *client;
    const char *name;
    PyObject *source;
    gpud_load_options options;
    uint64_t version;
    gpud_error err;
};

/* `args` is (client, name, source, settings). */
static bool read_load(PyObject *args, struct load *load)
{
    gpud_load_options *o = &load->options;
    *o = (gpud_load_options){.size = sizeof *o};
    int persist, is_reproducible;
    if (!PyArg_ParseTuple(args, "O&sO(pKzKKiIzKp)", to_client, &load->client, &load->name,
                          &load->source, &persist, &o->timeout_us, &o->precision, &o->max_batch,
                          &o->batch_delay_us, &o->priority, &o->keep_versions, &o->warm_up,
                          &o->result_cache, &is_reproducible))
        return false;
    o->flags =
        (persist ? 0U : GPUD_LOAD_NO_PERSIST) | (is_reproducible ? GPUD_LOAD_REPRODUCIBLE : 0U);
    return true;
}

static PyObject *end_load(const struct load *load, gpud_status status)
{
    return status ? raise_error(&load->err) : PyLong_FromUnsignedLongLong(load->version);
}

static PyObject *load_bytes(PyObject *module, PyObject *args)
{
    struct load l;
    Py_buffer onnx;
    if (!read_load(args, &l) || PyObject_GetBuffer(l.source, &onnx, PyBUF_SIMPLE) != 0)
        return NULL;
    gpud_status status;
    WAITING(status, gpud_load(l.client, l.name, onnx.buf, (size_t)onnx.len, &l.options, &l.version,
                              &l.err));
    PyBuffer_Release(&onnx);
    return end_load(&l, status);
}

static PyObject *load_file(PyObject *module, PyObject *args)
{
    struct load l;
    const char *path;
    if (!read_load(args, &l) || !PyArg_Parse(l.source, "y", &path))
        return NULL;
    gpud_status status;
    WAITING(status, gpud_load_file(l.client, l.name, path, &l.options, &l.version, &l.err));
    return end_load(&l, status);
}

static PyObject *push_weights(PyObject *module, PyObject *args)
{
    struct load l;
    struct tensors weights = {0};
    PyObject *version = NULL;
    if (read_load(args, &l) && tensors_borrow(&weights, l.source, NULL, false)) {
        gpud_status status;
        WAITING(status, gpud_push_weights(l.client, l.name, weights.items, weights.count,
                                          &l.options, &l.version, &l.err));
        version = end_load(&l, status);
    }
    tensors_release(&weights);
    return version;
}

static PyObject *snapshot(PyObject *module, PyObject *args)
{
    struct load l;
    const char *original;
    uint64_t number;
    if (!read_load(args, &l) || !PyArg_Parse(l.source, "(sK)", &original, &number))
        return NULL;
    gpud_status status;
    WAITING(status,
            gpud_snapshot(l.client, l.name, original, number, &l.options, &l.version, &l.err));
    return end_load(&l, status);
}

static PyObject *unload(PyObject *module, PyObject *args)
{
    gpud_client *client;
    const char *name;
    uint64_t version;
    if (!PyArg_ParseTuple(args, "O&sK", to_client, &client, &name, &version))
        return NULL;
    gpud_error err;
    gpud_status status;
    WAITING(status, gpud_unload(client, name, version, &err));
    return status ? raise_error(&err) : Py_NewRef(Py_None);
}

PyMethodDef client_functions[] = {
    {"connect", connect_to, METH_VARARGS},
    {"report", report, METH_VARARGS},
    {"model_open", model_open, METH_VARARGS},
    {"load_bytes", load_bytes, METH_VARARGS},
    {"load_file", load_file, METH_VARARGS},
    {"push_weights", push_weights, METH_VARARGS},
    {"snapshot", snapshot, METH_VARARGS},
    {"unload", unload, METH_VARARGS},
    {"string_code", string_code, METH_VARARGS},
    {"model_string", model_string, METH_VARARGS},
    {0},
};
