#include "onnx/container.h"

#include "ir/graph.h"
#include "onnx/formula.h"

struct container *container_create(struct builder *b, enum container_kind kind, size_t count)
{
    struct container *c = builder_alloc(b, 1, sizeof *c + count * sizeof(struct value *));
    if (c) {
        c->kind = kind;
        c->count = count;
    }
    return c;
}

struct value *container_handle(struct builder *b, struct container *container)
{
    return container && !builder_failed(b) ? &container->handle : graph_failure(b);
}

const struct container *as_container(const struct value *v)
{
    return v && dtype_kind(v->dtype) == KIND_NONE ? (const struct container *)v : NULL;
}

struct value *require_tensor(struct builder *b, struct value *v)
{
    if (!as_container(v))
        return v;
    return builder_fail(b, GPUD_INVALID, "expected a tensor, got %s",
                        as_container(v)->kind == CONTAINER_SEQUENCE ? "a sequence"
                                                                    : "an empty optional value");
}

struct value *container_stack(struct builder *b, const struct container *list)
{
    if (!list || list->stack || list->count == 0)
        return list ? list->stack : NULL;
    struct value **parts = builder_alloc(b, list->count, sizeof *parts);
    for (size_t i = 0; parts && i < list->count; i++) {
        if (!shape_equal(&list->items[i]->shape, &list->items[0]->shape))
            return NULL;
        parts[i] = unsqueeze(b, list->items[i], 0);
    }
    return parts ? ir_concat(b, parts, list->count, 0) : NULL;
}

struct value *container_unstack(struct builder *b, struct value *stack)
{
    struct container *c = container_create(b, CONTAINER_SEQUENCE, (size_t)stack->shape.dims[0]);
    for (size_t i = 0; c && i < c->count; i++)
        c->items[i] = squeeze(b, ir_slice(b, stack, 0, (int64_t)i, 1, 1), 1);
    if (c)
        c->stack = stack;
    return container_handle(b, c);
}
