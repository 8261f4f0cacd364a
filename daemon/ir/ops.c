#include "ir/ops.h"

#include "common/dtype.h"

const struct map_info map_ops[MAP_OP_COUNT] = {[MAP_NONE] = {"none", 0, ON_ANY},
#define X(NAME, name, operands, class) [MAP_##NAME] = {#name, operands, class},
                                               MAP_OPS(X)
#undef X
};

uint64_t map_identity(enum map_op op, gpud_dtype dtype)
{
    uint64_t element = 0;
    if (op == MAP_MAX || op == MAP_MIN)
        element_set_extreme(dtype, &element, op == MAP_MIN);
    else
        element_set_int(dtype, &element, 0, op == MAP_MUL);
    return element;
}
