#include "device/resident.h"

#include <stdlib.h>

#include "device/model.h"
#include "device/peer.h"
#include "device/state.h"

struct mirror {
    struct request *request;
    bool started;
    struct copy copy;
    char bytes[];
};

static struct span *span_of(struct request *request, const struct resident *resident)
{
    return resident->is_output ? &request->outputs_by_port[resident->port]->span
                               : &request->inputs[resident->port];
}

/* Always false. */
static bool blame(struct request *request, const struct resident *resident)
{
    const struct signature *signature = request_signature(request);
    const struct port *ports = resident->is_output ? signature->outputs : signature->inputs;
    error_prefix(&request->error, "%s '%s'", resident->is_output ? "output" : "input",
                 ports[resident->port].name);
    return false;
}

bool residents_hold(struct request *request)
{
    for (size_t i = 0; i < request->resident_count; i++) {
        struct resident *resident = &request->residents[i];
        size_t bytes = resident->is_output ? request->outputs_by_port[resident->port]->max_bytes
                                           : request->inputs[resident->port].bytes;
        if (tensor_hold(request->peer, resident->handle, resident->offset, bytes, &resident->tensor,
                        &resident->memory, &request->error) != GPUD_OK)
            return blame(request, resident);
    }
    return true;
}

void residents_drop(struct request *request)
{
    for (size_t i = 0; i < request->resident_count; i++) {
        struct resident *resident = &request->residents[i];
        if (resident->mirror)
            request->peer->mirror_bytes -= resident->mirror->copy.bytes;
        free(resident->mirror);
        tensor_drop(resident->tensor);
    }
}

/* A kernel may write one element before it has read another. */
static gpud_status check_apart(struct request *request, const struct resident *output,
                               gpud_error *err)
{
    uint64_t end = output->offset + span_of(request, output)->bytes;
    for (size_t i = 0; i < request->resident_count; i++) {
        const struct resident *other = &request->residents[i];
        uint64_t other_end = other->offset + span_of(request, other)->bytes;
        if (other != output && other->tensor == output->tensor &&
            max_size(other->offset, output->offset) < min_size(other_end, end))
            return error_set(err, GPUD_INVALID, "it overlaps another of the call's tensors");
    }
    return GPUD_OK;
}

static bool every_batch_can_use(const struct plan *plan, const struct plan_port *port,
                                int64_t units, const char *memory)
{
    size_t step_bytes = units > plan->max_units ? (size_t)plan->max_units * port->unit_bytes : 0;
    return (units == 1 || plan_port_is_dense(port)) && (uintptr_t)memory % LAUNCH_ALIGNMENT == 0 &&
           step_bytes % LAUNCH_ALIGNMENT == 0;
}

static void on_copied(struct copy *copy)
{
    request_copied(CONTAINER_OF(copy, struct mirror, copy)->request, &copy->error);
}

static gpud_status add_mirror(struct request *request, struct resident *resident, gpud_error *err)
{
    struct span *span = span_of(request, resident);
    struct peer *peer = request->peer;
    if (span->bytes > MAX_MIRROR_BYTES - peer->mirror_bytes)
        return error_set(err, span->bytes > MAX_MIRROR_BYTES ? GPUD_NO_MEMORY : GPUD_BUSY,
                         "its %s must pass through the host, where this client has %s of %s",
                         bytes_label(span->bytes).chars, bytes_label(peer->mirror_bytes).chars,
                         bytes_label(MAX_MIRROR_BYTES).chars);
    struct mirror *mirror = resident->mirror = malloc(sizeof *mirror + span->bytes);
    if (!mirror)
        return error_no_memory(err);
    *mirror = (struct mirror){request, .copy = {resident->is_output ? COPY_UPLOAD : COPY_DOWNLOAD,
                                                resident->memory, mirror->bytes, span->bytes,
                                                request->job.deadline_ns, on_copied}};
    peer->mirror_bytes += span->bytes;
    span->host = mirror->bytes;
    return GPUD_OK;
}

bool residents_place(struct request *request, const struct plan *plan)
{
    for (size_t i = 0; i < request->resident_count; i++) {
        struct resident *resident = &request->residents[i];
        const struct plan_port *ports = resident->is_output ? plan->outputs : plan->inputs;
        if (resident->is_output && check_apart(request, resident, &request->error) != GPUD_OK)
            return blame(request, resident);
        if (every_batch_can_use(plan, &ports[resident->port], request->fit.units,
                                resident->memory)) {
            span_of(request, resident)->device = resident->memory;
            request->uses_device_memory = true;
        } else if (add_mirror(request, resident, &request->error) != GPUD_OK) {
            return blame(request, resident);
        }
    }
    return true;
}

static void start_copies(struct request *request, bool outputs)
{
    for (size_t i = 0; i < request->resident_count; i++) {
        struct mirror *mirror = request->residents[i].mirror;
        if (!mirror || mirror->started || request->residents[i].is_output != outputs)
            continue;
        mirror->started = true;
        request->copies++;
        copy_start(request->peer->device, &mirror->copy);
    }
}

void residents_fetch(struct request *request)
{
    start_copies(request, false);
}

void residents_store(struct request *request)
{
    start_copies(request, true);
}
