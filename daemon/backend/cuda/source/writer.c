#include "backend/cuda/source/writer.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

const char *stored_type(gpud_dtype dtype)
{
    return dtype == GPUD_BOOL ? "boolean" : dtype_name(dtype);
}

/* Returns the definition's place in `names`. */
static size_t define(struct writer *w, const char *prefix, struct text *body,
                     struct kernel_name **names, size_t *count)
{
    struct digest digest = {0};
    digest_add(&digest, prefix, strlen(prefix));
    digest_add(&digest, body->chars, body->length);
    struct kernel_name name = {0};
    snprintf(name.chars, sizeof name.chars, "g%016" PRIx64 "%016" PRIx64, digest.high, digest.low);

    size_t at = 0;
    while (at < *count && strcmp((*names)[at].chars, name.chars) != 0)
        at++;
    if (at == *count) {
        struct kernel_name *grown = region_grow(&w->schedule->memory, *names, *count, sizeof name);
        w->failed |= !grown || body->failed;
        if (!w->failed) {
            *names = grown;
            grown[(*count)++] = name;
            text_printf(&w->schedule->source, "\n%s %s%s", prefix, name.chars, body->chars);
        }
    }
    text_free(body);
    return at;
}

struct kernel_name writer_add_function(struct writer *w, struct text *body)
{
    size_t at = define(w, "DEVICE void", body, &w->functions, &w->function_count);
    return w->failed ? (struct kernel_name){0} : w->functions[at];
}

void writer_add_kernel(struct writer *w, struct text *body, struct generated *launch)
{
    char prefix[80];
    snprintf(prefix, sizeof prefix, "extern \"C\" __global__ void __launch_bounds__(%d)",
             launch->block_threads);
    struct text whole = {.failed = body->failed};
    text_printf(&whole, "(const __grid_constant__ Call<%d%s> call)\n{\n%s}\n",
                (int)max_i64(launch->pointer_count, 1), launch->numbers ? ", conv_numbers" : "",
                body->chars);
    text_free(body);
    launch->kernel = define(w, prefix, &whole, &w->schedule->kernels, &w->schedule->kernel_count);
    if (!w->failed)
        w->schedule->kernels[launch->kernel].shared_bytes = launch->shared_bytes;
}

void writer_include(struct writer *w, const char *file)
{
    text_printf(&w->schedule->source, "\n#include \"%s\"\n", file);
}

struct generated *writer_add_variant(struct writer *w, struct variants *variants)
{
    if (!variants->list)
        variants->list = region_alloc(&w->schedule->memory, MAX_VARIANTS, sizeof *variants->list);
    w->failed |= !variants->list;
    return variants->list ? &variants->list[variants->count++] : NULL;
}

void writer_add_pointer(struct writer *w, struct generated *launch, struct pointer pointer)
{
    struct pointer *pointers = region_grow(&w->schedule->memory, launch->pointers,
                                           (size_t)launch->pointer_count, sizeof pointer);
    w->failed |= !pointers;
    if (pointers) {
        launch->pointers = pointers;
        pointers[launch->pointer_count++] = pointer;
    }
}

void writer_pointer(struct writer *w, struct text *out, struct generated *launch,
                    struct pointer pointer, gpud_dtype dtype_if_null)
{
    if (pointer.buffer == NO_BUFFER) {
        text_printf(out, "(const %s *)nullptr", stored_type(dtype_if_null));
        return;
    }
    const struct buffer *buffer = &w->plan->program.buffers[pointer.buffer];
    text_printf(out, "(%s *)call.pointers[%d]", stored_type(buffer->dtype), launch->pointer_count);
    if (buffer_unit_stride(buffer))
        text_printf(out, " + unit * %" PRId64 "ll", buffer_unit_stride(buffer));
    writer_add_pointer(w, launch, pointer);
}
