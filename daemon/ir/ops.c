#include "ir/ops.h"

const struct map_info map_ops[MAP_OP_COUNT] = {[MAP_NONE] = {"none", 0, ON_ANY},
#define X(NAME, name, operands, class) [MAP_##NAME] = {#name, operands, class},
                                               MAP_OPS(X)
#undef X
};
