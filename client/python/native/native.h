/* native.h: gpud._native, which puts libgpud within reach of Python. _native.pyi describes it.
 *
 * Thread: any that holds the GIL. It is released around everything that may wait.
 * Ownership: each of the library's objects is in a capsule, which closes it when the last reference
 * goes, and which keeps its client's capsule alive. So nothing closes under a running call.
 */
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdbool.h>

#include "gpud/gpud.h"

#define CLIENT "gpud.client"
#define MODEL "gpud.model"
#define STATE "gpud.state"

/* module.c */

/* Runs a call of the library without the GIL. On the main thread, signal handlers run meanwhile. If
 * one has raised, `status` is a failure even if the call succeeded, so free what that made. */
#define WAITING(status, call)          \
    do {                               \
        wait_begin();                  \
        (status) = (call);             \
        wait_end();                    \
        if (PyErr_Occurred())          \
            (status) = GPUD_CANCELLED; \
    } while (0)
void wait_begin(void);
void wait_end(void);

/* The same for what is brief, or must not fail. No handler runs. */
#define WITHOUT_GIL(statement)                      \
    do {                                            \
        PyThreadState *saved = PyEval_SaveThread(); \
        statement;                                  \
        PyEval_RestoreThread(saved);                \
    } while (0)

/* For gpud_connect_options: has a signal handler raised an exception? */
int wait_is_interrupted(void *context);

/* Raises the library's error, unless a signal handler has raised its own. Returns NULL. */
PyObject *raise_error(const gpud_error *err);

/* A new exception. */
PyObject *make_error(const gpud_error *err);

/* A capsule that keeps `owner`, which may be NULL, until `destroy` calls capsule_drop_owner(). */
PyObject *capsule_new(void *pointer, const char *name, PyCapsule_Destructor destroy,
                      PyObject *owner);
void capsule_drop_owner(PyObject *capsule);

/* For PyArg_ParseTuple's O&: sets a gpud_client *. */
int to_client(PyObject *capsule, void *client);

/* direct.c */

bool direct_init(void);

/* memory.c */

bool memory_init(void);

/* Writable bytes that the library allocated: an output or, with `client`, a buffer. The object owns
 * them, even if it cannot be made. */
PyObject *memory_new(void *data, size_t bytes, PyObject *client);

/* tensors.c */

/* Tensors that borrow the memory of Python's objects. A zeroed struct is empty. */
struct tensors {
    size_t count;
    gpud_tensor *items;
    Py_buffer *views;
    PyObject *source; /* Holds the names. */
};

/* `tuple` holds descriptions, or arrays of the types of `model`'s inputs. Release `tensors` even
 * after a failure. */
bool tensors_borrow(struct tensors *tensors, PyObject *tuple, const gpud_model *model,
                    bool writable);

/* A list of (dtype, shape, memory). Memory is None unless the library allocated it. */
PyObject *tensors_take_results(struct tensors *outputs);

void tensors_release(struct tensors *tensors);

PyObject *shape_tuple(const int64_t *shape, int32_t rank);

/* The functions of the module, by file. */
extern PyMethodDef client_functions[], call_functions[], direct_functions[], memory_functions[],
    state_functions[];
