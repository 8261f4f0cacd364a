#include "backend/cuda/source/writer.h"

#include <assert.h>
#include <inttypes.h>
#include <search.h>
#include <stdio.h>
#include <string.h>

static void keep(void *item)
{
    (void)item;
}

gpud_status writer_close(struct writer *w, gpud_error *err)
{
    tdestroy(w->kernel_tree, keep);
    text_free(&w->prelude);
    return w->failed ? error_no_memory(err) : GPUD_OK;
}

void *writer_alloc(struct writer *w, size_t count, size_t element_bytes)
{
    void *memory = region_alloc(&w->schedule->memory, count, element_bytes);
    w->failed |= !memory;
    return memory;
}

const char *stored_type(gpud_dtype dtype)
{
    return dtype == GPUD_BOOL ? "boolean" : dtype_name(dtype);
}

struct divisor divisor_of(int64_t value)
{
    uint64_t d = (uint64_t)value;
    unsigned shift = 0;
    while (UINT64_C(1) << shift < d)
        shift++;
    return (struct divisor){(unsigned)d, (unsigned)((((UINT64_C(1) << shift) - d) << 32) / d + 1),
                            shift};
}

static struct label name_by_text(const char *job, const struct text *text)
{
    struct digest digest = {0};
    digest_add(&digest, text->chars, text->length);
    struct label name;
    snprintf(name.chars, sizeof name.chars, "%.70s_%016" PRIx64, job, digest.high);
    return name;
}

struct label writer_define(struct writer *w, const char *prefix, struct text *body)
{
    struct label name = name_by_text("f", body);
    w->failed |= body->failed;
    if (!w->failed && !(w->prelude.chars && strstr(w->prelude.chars, name.chars)))
        text_printf(&w->prelude, "\n%s %s%s", prefix, name.chars, body->chars);
    text_free(body);
    return name;
}

void writer_include(struct writer *w, const char *file)
{
    if (!w->prelude.chars || !strstr(w->prelude.chars, file))
        text_printf(&w->prelude, "#include \"%s\"\n", file);
}

void writer_begin(struct writer *w, struct text *body)
{
    writer_include(w, "gate.cuh");
    text_printf(body, "    begin(call.header);\n    if (!passes_gate(call.header)) return;\n");
}

struct known_kernel {
    struct label name; /* First, so that a name can be searched for. */
    size_t number;
};

static int compare_names(const void *a, const void *b)
{
    return strcmp(a, b);
}

static size_t add_source(struct writer *w, struct label name, const char *text)
{
    struct schedule *s = w->schedule;
    struct known_kernel *known =
        region_copy(&s->sources, &(struct known_kernel){name, s->kernel_count}, sizeof *known);
    struct kernel_source *grown =
        region_grow(&s->memory, s->kernels, s->kernel_count, sizeof *grown);
    text = region_strdup(&s->sources, text);
    w->failed |= !known || !grown || !text || !tsearch(known, &w->kernel_tree, compare_names);
    if (w->failed)
        return 0;
    s->kernels = grown;
    grown[s->kernel_count].text = text;
    snprintf(grown[s->kernel_count].name, sizeof grown->name, "%.95s", name.chars);
    return s->kernel_count++;
}

void writer_add_kernel(struct writer *w, const char *job, const char *more, int least_blocks,
                       struct text *body, struct generated *launch)
{
    /* The service kernels work on whole batches. */
    const bool is_mixed = w->plan->is_mixed && w->schedule->kernel_count >= SERVICE_KERNELS;
    struct text *text = &w->prelude;
    text_printf(text, "\nextern \"C\" __global__ void __launch_bounds__(%d", launch->block_threads);
    if (least_blocks)
        text_printf(text, ", %d", least_blocks);
    text_printf(text, ") KERNEL(const __grid_constant__ Call<%d> batch%s",
                (int)max_i64(launch->pointer_count, 1), more);
    if (launch->box_map_count > 0)
        text_printf(text, ", const __grid_constant__ BoxMaps<%d> maps", launch->box_map_count);
    text_printf(text, ")\n{\n    ENTER(batch);\n%s}\n", body->chars);
    w->failed |= body->failed || text->failed;
    struct label name = name_by_text(job, text);
    struct known_kernel *const *found = tfind(&name, &w->kernel_tree, compare_names);
    text_free(body);
    if (!found && !w->failed)
        text_printf(body, "%s#define KERNEL %s\n%s", is_mixed ? "#define MIXED\n" : "", name.chars,
                    text->chars);
    w->failed |= body->failed;
    launch->kernel = found ? (*found)->number : w->failed ? 0 : add_source(w, name, body->chars);
    if (!w->failed) {
        size_t *most = &w->schedule->kernels[launch->kernel].shared_bytes;
        *most = max_size(*most, launch->shared_bytes);
    }
    text_free(body);
    text_free(text);
}

void writer_add_variant(struct writer *w, struct node *node, const struct generated *launch)
{
    struct generated *grown = region_grow(&w->schedule->memory, node->variants,
                                          (size_t)node->variant_count, sizeof *grown);
    w->failed |= !grown;
    if (w->failed)
        return;
    node->variants = grown;
    grown[node->variant_count++] = *launch;
    const char *name = w->schedule->kernels[launch->kernel].name;
    digest_add(&node->digest, name, strlen(name));
}

bool writer_end_variant(struct writer *w, struct node *node, int least_blocks, struct text *body,
                        struct generated *launch)
{
    if (launch->shared_bytes > w->gpu->shared_bytes || launch->pointer_count > MAX_POINTERS) {
        text_free(body);
        text_free(&w->prelude);
        return false;
    }
    writer_add_kernel(w, launch->name, "", least_blocks, body, launch);
    writer_add_variant(w, node, launch);
    return true;
}

int writer_add_pointer(struct writer *w, struct generated *launch, struct pointer pointer)
{
    struct pointer *pointers = region_grow(&w->schedule->memory, launch->pointers,
                                           (size_t)launch->pointer_count, sizeof pointer);
    w->failed |= !pointers;
    if (!pointers)
        return 0;
    launch->pointers = pointers;
    pointers[launch->pointer_count] = pointer;
    return launch->pointer_count++;
}

int writer_add_box_map(struct writer *w, struct generated *launch, struct box_map map)
{
    assert(launch->box_map_count < MAX_BOX_MAPS);
    struct box_map *maps = region_grow(&w->schedule->memory, launch->box_maps,
                                       (size_t)launch->box_map_count, sizeof map);
    w->failed |= !maps;
    if (!maps)
        return 0;
    launch->box_maps = maps;
    maps[launch->box_map_count] = map;
    return launch->box_map_count++;
}

void writer_pointer(struct writer *w, struct text *out, struct generated *launch,
                    struct pointer pointer, gpud_dtype dtype_if_null)
{
    if (pointer.buffer == NO_BUFFER) {
        text_printf(out, "(const %s *)nullptr", stored_type(dtype_if_null));
        return;
    }
    const struct buffer *buffer = writer_buffer(w, pointer.buffer);
    text_printf(out, "(%s *)call.pointers[%d]", stored_type(buffer->dtype),
                writer_add_pointer(w, launch, pointer));
    if (buffer_unit_stride(buffer))
        text_printf(out, " + unit * %" PRId64 "ll", buffer_unit_stride(buffer));
    if (pointer.turn_stride)
        text_printf(out, " + %s * %" PRId64 "ll", w->turn, pointer.turn_stride);
}

void writer_call(struct writer *w, struct text *out, struct generated *launch,
                 const struct step_call *call)
{
    text_printf(out, "%s", call->head);
    for (int i = 0; i < call->pointer_count; i++) {
        text_printf(out, ", ");
        writer_pointer(w, out, launch, call->pointers[i], GPUD_NO_DTYPE);
    }
}

struct label operations_label(const struct kernel *kernel)
{
    struct label label = {""};
    size_t length = 0;
    for (int i = 0; i < kernel->instruction_count && length < 32; i++) {
        const struct instruction *in = &kernel->instructions[i];
        const char *word = in->kind == OP_GATHER   ? "gather"
                           : in->kind == OP_REDUCE ? "reduce"
                                                   : NULL;
        if (in->kind == OP_MAP && in->op != MAP_CAST)
            word = map_ops[in->op].name;
        if (word && !strstr(label.chars, word))
            length +=
                (size_t)snprintf(label.chars + length, sizeof label.chars - length, "_%s", word);
    }
    return label;
}
