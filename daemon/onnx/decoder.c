#include "onnx/decoder.h"

#include <stdalign.h>
#include <stdlib.h>

#include "common/pages.h"

struct decoded_block {
    struct decoded_block *next;
    bool is_kept;
    alignas(max_align_t) char memory[];
};

static void *allocate(void *context, size_t bytes)
{
    struct decoder *d = context;
    if (bytes > d->budget_bytes || d->budget_bytes - bytes < sizeof(struct decoded_block)) {
        d->refusal = GPUD_INVALID;
        return NULL;
    }
    struct decoded_block *block = malloc(sizeof *block + bytes);
    if (!block) {
        d->refusal = GPUD_NO_MEMORY;
        return NULL;
    }
    d->budget_bytes -= sizeof *block + bytes;
    pages_prefault(block->memory, bytes);
    block->is_kept = false;
    return block->memory; /* NOLINT(clang-analyzer-unix.Malloc): release() finds the block. */
}

static void release(void *context, void *memory)
{
    (void)context;
    struct decoded_block *block = CONTAINER_OF(memory, struct decoded_block, memory);
    if (!block->is_kept)
        free(block);
}

gpud_status decoder_unpack(struct decoder *d, const ProtobufCMessageDescriptor *descriptor,
                           ProtobufCBinaryData bytes, void **out, gpud_error *err)
{
    ProtobufCAllocator allocator = {allocate, release, d};
    *out = protobuf_c_message_unpack(descriptor, &allocator, bytes.len, bytes.data);
    if (*out)
        return GPUD_OK;
    if (d->refusal == GPUD_NO_MEMORY)
        return error_no_memory(err);
    if (d->refusal == GPUD_INVALID)
        return error_set(err, GPUD_INVALID, "decoding takes too much memory for a file this size");
    return error_set(err, GPUD_INVALID, "not valid ONNX: its %zu bytes cannot be decoded",
                     bytes.len);
}

void *decoder_alloc(struct decoder *d, size_t bytes)
{
    return allocate(d, bytes);
}

void decoder_release(struct decoder *d, void *message)
{
    ProtobufCAllocator allocator = {allocate, release, d};
    if (message)
        protobuf_c_message_free_unpacked(message, &allocator);
}

void *decoder_keep(struct decoder *d, void *field)
{
    if (!field)
        return NULL;
    struct decoded_block *block = CONTAINER_OF(field, struct decoded_block, memory);
    if (!block->is_kept) {
        *block = (struct decoded_block){.next = d->kept, .is_kept = true};
        d->kept = block;
    }
    return field;
}

void decoder_free(struct decoder *d)
{
    while (d->kept) {
        struct decoded_block *next = d->kept->next;
        free(d->kept);
        d->kept = next;
    }
}
