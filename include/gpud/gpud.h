/* gpud.h: run ONNX models on a GPU that the gpud daemon owns.
 *
 * A first program connects, opens a model, infers and closes. There is nothing to set up first.
 *
 * Threads: clients, models and queues may be shared by any number of threads. Only a function
 * that closes or frees an object must not overlap other uses of it.
 * fork: a child may go on using the clients and models that it inherited. It can only close its
 * parent's queues, and has none of its device tensors. Buffers become ordinary memory.
 * Errors: a function that can fail returns a status. After a failure, and only then, `err` is worth
 * reading; it may be NULL. What the function was to make is then NULL, or 0.
 * Pointers: NULL is GPUD_INVALID, except for an empty array and where a comment allows it. The
 * library keeps no argument after a function returns, except where a comment says so.
 * Options: set `size` to the struct's sizeof, so that later releases can add fields. Zero in any
 * other field means its default, and NULL means all of them.
 * Later releases may also add statuses and types. gpud_error and gpud_tensor will not change.
 */
#ifndef GPUD_GPUD_H
#define GPUD_GPUD_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define GPUD_API __attribute__((visibility("default")))

/* ---- Errors ---- */

typedef enum gpud_status {
    GPUD_OK = 0,
    GPUD_INVALID = 1,     /* An argument, a tensor or a file is wrong. */
    GPUD_NOT_FOUND = 2,   /* No such model or version. */
    GPUD_UNSUPPORTED = 3, /* Valid, but gpud cannot do it. */
    GPUD_NO_MEMORY = 4,   /* It does not fit on the host or on the device. */
    GPUD_BUSY = 5,        /* A queue is full. Try again. */
    GPUD_TIMEOUT = 6,     /* The deadline passed. */
    GPUD_CANCELLED = 7,   /* The call was given up before it ended. */
    GPUD_UNAVAILABLE = 8, /* No daemon answers, or it is stopping. Try again. */
    GPUD_DENIED = 9,      /* The caller lacks permission. */
    GPUD_INTERNAL = 10,   /* A fault in gpud or in the device. */
    GPUD_LOST = 11        /* A device tensor or a version went with the daemon that had it. */
} gpud_status;

typedef struct gpud_error {
    gpud_status status;
    char message[1020];
} gpud_error;

/* A short lower-case name such as "not_found". Never NULL. */
GPUD_API const char *gpud_status_name(gpud_status status);

/* The library's release, such as "0.1.0". */
GPUD_API const char *gpud_version(void);

/* ---- Tensors ---- */

#define GPUD_MAX_RANK 8

/* The numbers are ONNX's. */
typedef enum gpud_dtype {
    GPUD_NO_DTYPE = 0,
    GPUD_FLOAT32 = 1,
    GPUD_UINT8 = 2,
    GPUD_INT8 = 3,
    GPUD_UINT16 = 4,
    GPUD_INT16 = 5,
    GPUD_INT32 = 6,
    GPUD_INT64 = 7,
    GPUD_BOOL = 9, /* One byte; anything but zero is true. */
    GPUD_FLOAT16 = 10,
    GPUD_FLOAT64 = 11,
    GPUD_UINT32 = 12,
    GPUD_UINT64 = 13,
    GPUD_BFLOAT16 = 16
} gpud_dtype;

/* NumPy's name, such as "float32", and the bytes of one element. An unknown type gives "unknown"
 * and 0. */
GPUD_API const char *gpud_dtype_name(gpud_dtype dtype);
GPUD_API size_t gpud_dtype_size(gpud_dtype dtype);

/* Names memory on the device: see gpud_device_alloc(). No number is used twice, and 0 is none. */
typedef uint64_t gpud_device_tensor;

/* A dense row-major array. Start from all zeros, and set what you need.
 *
 * An input has dtype, rank, shape, data and bytes, which is exactly what those need.
 * An output has data and bytes, which may be more than it needs, and the call sets its dtype, rank
 * and shape. If `data` is NULL, a call that succeeds also allocates it and sets `bytes`; pass it to
 * gpud_free() afterwards.
 *
 * Either may lie on the device instead. Then `data` stays NULL, and the memory is the `bytes` from
 * `device_offset` on, in the device tensor `device`. */
typedef struct gpud_tensor {
    const char *name; /* NULL: the model's input or output at this position. */
    gpud_dtype dtype;
    int32_t rank;
    int64_t shape[GPUD_MAX_RANK];
    void *data;
    size_t bytes;
    gpud_device_tensor device;
    uint64_t device_offset; /* In bytes. */
} gpud_tensor;

/* Frees an output or a report that the library allocated. Accepts NULL. */
GPUD_API void gpud_free(void *memory);

/* ---- Clients ---- */

typedef struct gpud_client gpud_client;

enum {
    GPUD_CONNECT_NO_SHARED_MEMORY = 1 /* Send tensors through the socket, even to a local daemon. */
};

typedef struct gpud_connect_options {
    uint32_t size;
    uint32_t flags;      /* GPUD_CONNECT_* */
    uint64_t timeout_us; /* For connecting, and for each call that sets none. Default: 60 s. */
    const char *token;   /* For a daemon that asks for one. Default: $GPUD_TOKEN. */

    /* For answering Ctrl-C. A thread of yours that waits in one of the client's functions calls
     * this about 20 times a second. If the result is not zero, the wait ends as if its deadline had
     * passed; go on giving that result until the function returns. It must not use the client.
     * Both fields are kept until the client is closed. */
    int (*interrupted)(void *context);
    void *context;
} gpud_connect_options;

/* `server` is a socket's path or HOST:PORT. NULL means $GPUD_SERVER or, without that, the user's
 * own daemon and then the system's. Up to 16 addresses, with commas between them, name daemons
 * that serve the same models: calls take turns among those that are up, and reports and
 * device tensors are from the first of those.
 *
 * Connecting fails at once if no daemon answers. Later, a call whose daemon restarts or dies waits
 * for the next one until its deadline, and is made again. One that is lost twice, and so may be the
 * cause, fails with GPUD_INTERNAL. */
GPUD_API gpud_status gpud_connect(const char *server, const gpud_connect_options *options,
                                  gpud_client **client, gpud_error *err);

/* Also closes the client's models, queues and states, and frees its buffers and device tensors.
 * Accepts NULL. */
GPUD_API void gpud_close(gpud_client *client);

/* Asks the daemon about "status" or "models". `*json` is an object; pass it to gpud_free(). */
GPUD_API gpud_status gpud_report(gpud_client *client, const char *topic, char **json,
                                 gpud_error *err);

/* ---- Models ---- */

typedef struct gpud_model gpud_model;

typedef struct gpud_model_options {
    uint32_t size;
    uint32_t flags;   /* Zero. */
    uint64_t version; /* Default: the newest. */
} gpud_model_options;

/* An input or output as the model declares it. The library owns it, and may add fields. */
typedef struct gpud_port {
    const char *name;
    gpud_dtype dtype;
    int32_t rank;                 /* -1 if the model does not say. */
    int64_t shape[GPUD_MAX_RANK]; /* -1 on an axis whose size may vary. */
    uint64_t is_string; /* If not 0, its int64 elements are codes: see gpud_string_code(). */
} gpud_port;

GPUD_API gpud_status gpud_model_open(gpud_client *client, const char *name,
                                     const gpud_model_options *options, gpud_model **model,
                                     gpud_error *err);

/* First collect its submitted calls, or close their queues. Accepts NULL. */
GPUD_API void gpud_model_close(gpud_model *model);

/* 0 for NULL. */
GPUD_API size_t gpud_model_input_count(const gpud_model *model);
GPUD_API size_t gpud_model_output_count(const gpud_model *model);

/* NULL past the last one. As it was when the model was opened, and valid until that is closed. */
GPUD_API const gpud_port *gpud_model_input(const gpud_model *model, size_t index);
GPUD_API const gpud_port *gpud_model_output(const gpud_model *model, size_t index);

/* For bindings: how the inputs and outputs nest, as the JSON text that the ONNX file's metadata has
 * under the key "gpud.structure". NULL if it has none. Valid until the model is closed. */
GPUD_API const char *gpud_model_structure(const gpud_model *model);

/* Strings, such as categories and class labels, travel as int64 codes. A code is a hash of the
 * string's bytes, and is the same for every model and release. */
GPUD_API int64_t gpud_string_code(const char *text, size_t bytes);

/* The string behind a code in one of the model's outputs, valid until the model is closed. NULL if
 * the version that was opened has none; if a newer one answered, open the model again. */
GPUD_API const char *gpud_model_string(const gpud_model *model, int64_t code);

/* ---- Loading ---- */

/* With several addresses, a load, a push or an unload goes to each daemon in turn, and each has the
 * whole timeout. One that fails or is down does not stop or undo the others: the status is that of
 * the first failure, and the message lists them. Each daemon numbers its own versions, and
 * `*version` is the first one's. None of these is made again if its daemon dies. */

enum {
    GPUD_LOAD_NO_PERSIST = 1,  /* Faster, but a restart of the daemon loses the version. */
    GPUD_LOAD_REPRODUCIBLE = 2 /* The bits of an answer do not depend on its batch. */
};

/* A setting that is left at zero comes from the daemon's configuration. */
typedef struct gpud_load_options {
    uint32_t size;
    uint32_t flags;          /* GPUD_LOAD_* */
    uint64_t timeout_us;     /* Default: the client's. A load that times out may still happen. */
    const char *precision;   /* "fp32", "tf32", "fp16" or "bf16". */
    uint64_t max_batch;      /* The most rows, or requests, in one batch. */
    uint64_t batch_delay_us; /* How long a batch that is not full may wait for more calls. */
    int32_t priority;        /* GPUD_PRIORITY_*, for the calls that set none. */
    uint32_t keep_versions;  /* How many of the newest versions go on serving. */
    const char *warm_up;     /* Calls to compile for now, such as "ids=1x64 mask=1x64, ids=1x128
                                mask=1x128". Inputs that are left out have their declared shapes. */
    uint64_t result_cache;   /* Bytes of host memory, from 1 MiB, for the answers to recent rows. */
} gpud_load_options;

/* Makes an ONNX file's bytes the newest version of a model, which need not exist yet. It returns
 * once that version answers calls, and sets `*version` unless that is NULL. On failure, what served
 * before goes on serving. If only the weights differ, the model's plans are kept. */
GPUD_API gpud_status gpud_load(gpud_client *client, const char *name, const void *onnx,
                               size_t bytes, const gpud_load_options *options, uint64_t *version,
                               gpud_error *err);

/* The same, for a file and the external data in its folder. The caller's process reads them. */
GPUD_API gpud_status gpud_load_file(gpud_client *client, const char *name, const char *path,
                                    const gpud_load_options *options, uint64_t *version,
                                    gpud_error *err);

/* Makes a new version from the newest one, with other values for its ONNX initializers. Give each
 * floating-point initializer, by name and with its own type and shape; the others may be left out.
 * A setting that is left at zero stays as it was. */
GPUD_API gpud_status gpud_push_weights(gpud_client *client, const char *name,
                                       const gpud_tensor *weights, size_t count,
                                       const gpud_load_options *options, uint64_t *version,
                                       gpud_error *err);

/* Makes version `original_version` of `original`, or its newest for 0, the newest version of
 * `name`. The two share their weights on the host. The snapshot has the original's settings, except
 * for the result cache and the warm-up; unless it is given a warm-up, its first call puts it on the
 * device. */
GPUD_API gpud_status gpud_snapshot(gpud_client *client, const char *name, const char *original,
                                   uint64_t original_version, const gpud_load_options *options,
                                   uint64_t *version, gpud_error *err);

/* Drops one version or, with 0, all of them. It returns once the calls that had reached them have
 * ended and their memory is free. */
GPUD_API gpud_status gpud_unload(gpud_client *client, const char *name, uint64_t version,
                                 gpud_error *err);

/* ---- Inference ---- */

/* A call that waits runs before those of lower priority, though never so as to starve them. */
enum {
    GPUD_PRIORITY_LOW = -1,
    GPUD_PRIORITY_NORMAL = 0,
    GPUD_PRIORITY_HIGH = 1
};

typedef struct gpud_state gpud_state;

typedef struct gpud_call_options {
    uint32_t size;
    uint32_t flags;       /* Zero. */
    uint64_t timeout_us;  /* Default: the client's. */
    uint64_t *version;    /* If set, receives the version of the model that answered. */
    int32_t priority;     /* GPUD_PRIORITY_*. Default: the model's. */
    uint32_t reserved;    /* Zero. */
    gpud_state *state;    /* Gives the inputs that it carries, and takes their next values. */
    const uint64_t *seed; /* If set, the model's random draws depend only on it and on the row. */
} gpud_call_options;

/* Runs the model and waits for it. Give every input, and the outputs that you want. */
GPUD_API gpud_status gpud_infer(gpud_model *model, const gpud_tensor *inputs, size_t input_count,
                                gpud_tensor *outputs, size_t output_count,
                                const gpud_call_options *options, gpud_error *err);

/* Makes a call that wants no outputs, and then times each step of the plan that served it. It needs
 * the right to load models. `*json` is what `gpud-cli profile --json` prints; pass it to
 * gpud_free(). */
GPUD_API gpud_status gpud_profile(gpud_model *model, const gpud_tensor *inputs, size_t input_count,
                                  char **json, gpud_error *err);

/* A queue collects calls that run while their caller does something else. */
typedef struct gpud_queue gpud_queue;

GPUD_API gpud_status gpud_queue_open(gpud_client *client, gpud_queue **queue, gpud_error *err);

/* Gives up the calls that were not collected. The daemon may still write those of their outputs
 * that are in buffers or on the device. Accepts NULL. */
GPUD_API void gpud_queue_close(gpud_queue *queue);

/* A descriptor for poll() or an event loop: readable while gpud_collect() has a call to give, and
 * now and then when it has none. Do not read or close it. -1 for NULL. */
GPUD_API int gpud_queue_fd(const gpud_queue *queue);

/* Starts what gpud_infer() does. On success, the call comes out of gpud_collect() exactly once.
 * Until then, keep the model open, and keep the inputs' data, the `outputs` array and its data, and
 * `*options->version` alive and untouched. `tag` is yours, and is not NULL. */
GPUD_API gpud_status gpud_submit(gpud_queue *queue, gpud_model *model, const gpud_tensor *inputs,
                                 size_t input_count, gpud_tensor *outputs, size_t output_count,
                                 const gpud_call_options *options, void *tag, gpud_error *err);

/* Takes one call that has ended, sets `*tag`, and returns that call's status. If none ends within
 * `wait_us` (0: do not wait), `*tag` is NULL and the status is GPUD_OK. */
GPUD_API gpud_status gpud_collect(gpud_queue *queue, uint64_t wait_us, void **tag, gpud_error *err);

/* Asks the daemon to drop the queue's running calls that have this tag, and does not wait. Each
 * still comes out of gpud_collect(): as GPUD_CANCELLED, or as it ended if that was too late.
 * GPUD_NOT_FOUND if no call that has yet to be collected has the tag. */
GPUD_API gpud_status gpud_cancel(gpud_queue *queue, void *tag, gpud_error *err);

/* ---- Buffers ---- */

/* Zeroed, page-aligned memory that the GPU reads and writes where it lies. A tensor whose data is
 * anywhere inside a buffer is not copied by the library, unless it is an output that overlaps an
 * input. Without shared memory, as with a remote daemon, a buffer is ordinary memory. After a call
 * that timed out, the daemon may still write that call's outputs. */
GPUD_API gpud_status gpud_buffer_alloc(gpud_client *client, size_t bytes, void **buffer,
                                       gpud_error *err);

/* `buffer` is what gpud_buffer_alloc() gave, or NULL. No call may still be using it. */
GPUD_API gpud_status gpud_buffer_free(gpud_client *client, void *buffer, gpud_error *err);

/* ---- Device tensors ---- */

/* A device tensor is bytes that stay on the device between calls; each call gives them a type and
 * a shape. It belongs to its client, and any thread may use or free it. Naming one that is freed,
 * or another client's, is GPUD_INVALID. Once the client has lost its connection, as it does when
 * the daemon restarts, naming one from before is GPUD_LOST, and it need not be freed. */

enum {
    GPUD_DEVICE_NO_WAIT = 1 /* An allocation that would have to wait is GPUD_BUSY instead. */
};

typedef struct gpud_device_options {
    uint32_t size;
    uint32_t flags;      /* GPUD_DEVICE_* */
    uint64_t timeout_us; /* Default: the client's. */
} gpud_device_options;

/* Zeroed memory. While there is no room, allocations wait their turn, until their deadlines. One
 * that could never fit is GPUD_NO_MEMORY at once. */
GPUD_API gpud_status gpud_device_alloc(gpud_client *client, size_t bytes,
                                       const gpud_device_options *options,
                                       gpud_device_tensor *tensor, gpud_error *err);

/* Calls and copies that are using it go on, and the memory returns when they end. Accepts 0. */
GPUD_API gpud_status gpud_device_free(gpud_client *client, gpud_device_tensor tensor,
                                      gpud_error *err);

/* These copy `bytes` to or from `offset` in the tensor, and return when the copy has ended. They
 * are fastest when `data` is in a buffer. */
GPUD_API gpud_status gpud_device_upload(gpud_client *client, gpud_device_tensor tensor,
                                        size_t offset, const void *data, size_t bytes,
                                        const gpud_device_options *options, gpud_error *err);
GPUD_API gpud_status gpud_device_download(gpud_client *client, gpud_device_tensor tensor,
                                          size_t offset, void *data, size_t bytes,
                                          const gpud_device_options *options, gpud_error *err);

/* ---- State ---- */

/* A state keeps an actor's recurrent values on the device. A call that names it in its options
 * leaves out the inputs and outputs that it carries, and tensors without names count the others.
 * An input that is given all the same, by name, replaces the state's value for that call.
 *
 * Only a call that succeeds changes a state. It serves one call or function at a time, with any of
 * its client's models or versions that have those inputs and outputs. It is made of device tensors,
 * two for each value, so it waits for room as they do and is GPUD_LOST when they are. */

/* Output `outputs[i]` of each call becomes input `inputs[i]` of the next. The values start as
 * zeros, with the inputs' declared shapes and `rows` on their one dynamic axis. */
GPUD_API gpud_status gpud_state_open(gpud_model *model, const char *const *outputs,
                                     const char *const *inputs, size_t count, size_t rows,
                                     const gpud_device_options *options, gpud_state **state,
                                     gpud_error *err);

/* First collect its submitted call, or close that queue. Accepts NULL. */
GPUD_API void gpud_state_close(gpud_state *state);

/* Sets the values to zeros, which also makes a lost state usable again. */
GPUD_API gpud_status gpud_state_reset(gpud_state *state, gpud_error *err);

/* Fills `value` as a call fills an output on the host. Its `name` is that of a carried input. */
GPUD_API gpud_status gpud_state_read(gpud_state *state, gpud_tensor *value, gpud_error *err);

/* The two carry the same inputs, with the same shapes. They may be of different clients. */
GPUD_API gpud_status gpud_state_copy(gpud_state *to, gpud_state *from, gpud_error *err);

#ifdef __cplusplus
}
#endif

#endif
