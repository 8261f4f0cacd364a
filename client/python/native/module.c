/* The module, and what all of its functions share: waiting, errors and capsules. */
#include "native.h"

#include <unistd.h>

/* While this thread is in the library without the GIL. */
static _Thread_local PyThreadState *waiting;

void wait_begin(void)
{
    waiting = PyEval_SaveThread();
}

void wait_end(void)
{
    PyThreadState *state = waiting;
    waiting = NULL;
    PyEval_RestoreThread(state);
}

/* Only the main thread runs handlers. Another must not ask for the GIL here, because an interpreter
 * that is exiting would end the thread in the middle of the library's call. */
int wait_is_interrupted(void *context)
{
    (void)context;
    if (!waiting || gettid() != getpid())
        return false;
    wait_end();
    bool raised = PyErr_Occurred() || PyErr_CheckSignals() != 0;
    wait_begin();
    return raised;
}

PyObject *make_error(const gpud_error *err)
{
    PyObject *errors = PyImport_ImportModule("gpud.errors");
    PyObject *error = errors ? PyObject_CallMethod(errors, "from_status", "sy",
                                                   gpud_status_name(err->status), err->message)
                             : NULL;
    Py_XDECREF(errors);
    return error;
}

PyObject *raise_error(const gpud_error *err)
{
    PyObject *error = PyErr_Occurred() ? NULL : make_error(err);
    if (error)
        PyErr_SetObject((PyObject *)Py_TYPE(error), error);
    Py_XDECREF(error);
    return NULL;
}

PyObject *capsule_new(void *pointer, const char *name, PyCapsule_Destructor destroy,
                      PyObject *owner)
{
    PyObject *capsule = PyCapsule_New(pointer, name, destroy);
    if (capsule)
        PyCapsule_SetContext(capsule, Py_XNewRef(owner));
    return capsule;
}

void capsule_drop_owner(PyObject *capsule)
{
    Py_XDECREF((PyObject *)PyCapsule_GetContext(capsule));
}

int to_client(PyObject *capsule, void *client)
{
    return (*(gpud_client **)client = PyCapsule_GetPointer(capsule, CLIENT)) != NULL;
}

PyMODINIT_FUNC PyInit__native(void);

PyMODINIT_FUNC PyInit__native(void)
{
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "gpud._native", .m_size = -1};
    PyObject *module = memory_init() && direct_init() ? PyModule_Create(&definition) : NULL;
    if (module && (PyModule_AddFunctions(module, client_functions) != 0 ||
                   PyModule_AddFunctions(module, call_functions) != 0 ||
                   PyModule_AddFunctions(module, direct_functions) != 0 ||
                   PyModule_AddFunctions(module, memory_functions) != 0 ||
                   PyModule_AddFunctions(module, state_functions) != 0 ||
                   PyModule_AddStringConstant(module, "release", gpud_version()) != 0))
        Py_CLEAR(module);
    return module;
}
