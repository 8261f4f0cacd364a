#include "models/warm_up.h"

#include <stdlib.h>
#include <string.h>

#define MAX_SIZE_DIGITS 12

static gpud_status parse_shape(const char *text, struct shape *out, gpud_error *err)
{
    size_t bytes;
    *out = SCALAR_SHAPE;
    for (const char *at = text; out->rank < GPUD_MAX_RANK; at++) {
        size_t digits = strspn(at, "0123456789");
        if (digits == 0 || digits > MAX_SIZE_DIGITS)
            break;
        out->dims[out->rank++] = strtoll(at, NULL, 10);
        at += digits;
        if (!*at)
            return shape_bytes(out, sizeof(double), &bytes, err);
        if (*at != 'x')
            break;
    }
    return error_set(err, GPUD_INVALID, "'%.64s' is not a shape such as 1x3x224x224", text);
}

static int count_dynamic_axes(const struct port *port)
{
    int count = port->any_rank ? GPUD_MAX_RANK : 0;
    for (int axis = 0; axis < port->shape.rank; axis++)
        count += port->shape.dims[axis] < 0;
    return count;
}

/* `word` is NAME=SHAPE or SHAPE. An argument has no type until it has a shape. */
static gpud_status read_word(char *word, const struct signature *signature, struct argument *call,
                             struct shape *for_the_rest, gpud_error *err)
{
    char *equals = strrchr(word, '=');
    if (!equals)
        return parse_shape(word, for_the_rest, err);
    *equals = '\0';
    for (size_t i = 0; i < signature->input_count; i++) {
        if (strcmp(signature->inputs[i].name, word) == 0) {
            call[i].dtype = signature->inputs[i].dtype;
            return parse_shape(equals + 1, &call[i].shape, err);
        }
    }
    return error_set(err, GPUD_INVALID, "no input is named '%.64s'", word);
}

static gpud_status read_call(char *text, const struct signature *signature, struct argument *call,
                             gpud_error *err)
{
    static const uint64_t zeros[MAX_KEY_BYTES / sizeof(uint64_t)];
    struct shape for_the_rest = SCALAR_SHAPE;
    for (char *word; (word = strsep(&text, " \t"));) {
        gpud_status status = *word ? read_word(word, signature, call, &for_the_rest, err) : GPUD_OK;
        if (status != GPUD_OK)
            return status;
    }
    for (size_t i = 0; i < signature->input_count; i++) {
        const struct port *port = &signature->inputs[i];
        int dynamic_axes = count_dynamic_axes(port);
        call[i].data = zeros;
        if (call[i].dtype != GPUD_NO_DTYPE)
            continue;
        call[i].dtype = port->dtype;
        call[i].shape = dynamic_axes > 0 && for_the_rest.rank > 0 ? for_the_rest : port->shape;
        if (dynamic_axes > 1 && for_the_rest.rank == 0)
            return error_set(err, GPUD_INVALID, "input '%s' is %s, and needs a shape", port->name,
                             port_label(port).chars);
        for (int axis = 0; axis < call[i].shape.rank; axis++)
            call[i].shape.dims[axis] = llabs(call[i].shape.dims[axis]);
    }
    return GPUD_OK;
}

gpud_status warm_up_read(const char *text, const struct signature *signature, struct region *memory,
                         struct model_origin *out, gpud_error *err)
{
    if (!*text)
        return GPUD_OK;
    char *rest = region_strdup(memory, text);
    struct argument *calls =
        region_alloc(memory, MAX_PLANS * signature->input_count, sizeof *calls);
    if (!rest || !calls)
        return error_no_memory(err);
    out->calls = calls;
    for (char *call; (call = strsep(&rest, ",")); calls += signature->input_count) {
        if (++out->call_count > MAX_PLANS)
            return error_set(err, GPUD_INVALID, "there are more than %d warm-up calls", MAX_PLANS);
        gpud_status status = read_call(call, signature, calls, err);
        if (status != GPUD_OK) {
            error_prefix(err, "warm-up call %zu", out->call_count);
            return status;
        }
    }
    return GPUD_OK;
}
