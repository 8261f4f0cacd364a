#include "onnx/container.h"

#include "ir/graph.h"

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
