// tensor_maps.cuh: copies of boxes by the copy engine (sm_90 only). The host makes the maps.
#pragma once

#include "elements.cuh"

struct alignas(64) TensorMap {
    char bytes[128];
};

// The second argument of a kernel that has box maps.
template <int COUNT> struct BoxMaps {
    TensorMap of[COUNT];
};

// Where a box starts along a map's axes, innermost first.
struct Corner {
    int at[5];
};

// Elements outside the tensor are zeros. The barrier `full` counts the bytes.
DEVICE void copy_box(uint32 to, uint32 full, const TensorMap &map, Corner c)
{
    asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%3, %4, %5, %6, %7}], [%2];" ::"r"(to),
                 "l"(&map), "r"(full), "r"(c.at[0]), "r"(c.at[1]), "r"(c.at[2]), "r"(c.at[3]),
                 "r"(c.at[4])
                 : "memory");
}

DEVICE void prefetch_map(const TensorMap &map)
{
    asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}
