// tile_feed.cuh: has the copy engine fill the stages that tile_wgmma.cuh multiplies (sm_90 only).
//
// It also gathers a convolution's windows, and permutes the weight's rows as in tile_mma.cuh.
//
// Gathering every window is slower than multiplying it. So with stride 1, all the images can lie on
// one *line* of positions, with their padding between rows and between images. A tile's stretch of
// the line is then copied once, into a ring of its own, and a tap is only an offset along it. A
// volume's planes are images, with a stretch for each slice of the filter. Where all of a block's
// weights fit in the stages, they are then copied once and stay.
#pragma once

#include "barriers.cuh"
#include "frame.cuh"
#include "tensor_maps.cuh"

struct TensorMaps {
    TensorMap left, right;
};

enum LeftOperand {
    LEFT_ROWS,
    LEFT_WINDOWS,
    LEFT_LINE
};

// AXES is the number of spatial axes. The result is RAGGED if a group's columns are not a multiple
// of 32. The BLOCKS of a cluster divide one tile's stages.
template <class T, LeftOperand LEFT, int AXES, bool GROUPED, int ROWS, int COLUMNS, int STAGES,
          bool KEEPS_WEIGHTS, bool RAGGED, int BLOCKS>
struct TileFeed {
    static constexpr bool IS_LINE = LEFT == LEFT_LINE, IS_3D = AXES == 3;
    static constexpr int DEPTH = 128 / sizeof(T), LEFT_BYTES = IS_LINE ? 0 : ROWS * 128,
                         STAGE_BYTES = LEFT_BYTES + COLUMNS * 128;

    // A pixel's coordinates, or a tap's.
    struct Point {
        int z, y, x, image;
    };

    // A tile's first row, and its first column within its group.
    struct Tile {
        int row, group, column;
    };

    // Of a tile's stages, which go by panel and then by tap, this block's start at share(p, 0) and
    // end at share(p, 1).
    DEVICE int share(const product_numbers &p, int end)
    {
        const int panels = (p.channels.value + DEPTH - 1) / DEPTH;
        return panels * quotient(p.depth, p.channels) * (blockIdx.x % BLOCKS + end) / BLOCKS;
    }

    // Calls work(channel, tap) for each of them.
    template <class Work> DEVICE void each_stage(const product_numbers &p, Work work)
    {
        const int taps = quotient(p.depth, p.channels), first = share(p, 0);
        int channel = first / taps * DEPTH, tap = first % taps;
        for (int left = share(p, 1) - first; left > 0; left--) {
            work(channel, tap);
            channel += ++tap == taps ? DEPTH : 0;
            tap = tap == taps ? 0 : tap;
        }
    }

    DEVICE Tile tile_at(const product_numbers &p, uint32 at)
    {
        at /= BLOCKS;
        const int column = peel(at, p.column_tiles) * COLUMNS, groups = GROUPED ? p.groups : 1;
        return {int(at / groups) * ROWS, int(at % groups), column};
    }

    DEVICE void copy_pixels(uint32 to, uint32 full, const TensorMap &map, int channel, Point at,
                            Point tap)
    {
        if constexpr (IS_3D)
            asm volatile(
                "cp.async.bulk.tensor.5d.shared::cluster.global.im2col.mbarrier::"
                "complete_tx::bytes [%0], [%1, {%3, %4, %5, %6, %7}], [%2], {%8, %9, %10};" ::"r"(
                    to),
                "l"(&map), "r"(full), "r"(channel), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.image),
                "h"(uint16(tap.x)), "h"(uint16(tap.y)), "h"(uint16(tap.z))
                : "memory");
        else if constexpr (AXES == 1)
            asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.im2col.mbarrier::"
                         "complete_tx::bytes [%0], [%1, {%3, %4, %5}], [%2], {%6};" ::"r"(to),
                         "l"(&map), "r"(full), "r"(channel), "r"(at.x), "r"(at.image),
                         "h"(uint16(tap.x))
                         : "memory");
        else
            asm volatile(
                "cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::"
                "complete_tx::bytes [%0], [%1, {%3, %4, %5, %6}], [%2], {%7, %8};" ::"r"(to),
                "l"(&map), "r"(full), "r"(channel), "r"(at.x), "r"(at.y), "r"(at.image),
                "h"(uint16(tap.x)), "h"(uint16(tap.y))
                : "memory");
    }

    DEVICE void copy_weights(uint32 to, uint32 full, const TensorMap &map, int k, int column)
    {
        UNROLL for (int i = 0; i < (RAGGED ? COLUMNS : 32); i += 32)
            copy_box(to + i * 128, full, map,
                     {k, 0, RAGGED ? (column + i) / 8 : 0, 0, RAGGED ? 0 : column / 32});
    }

    // Where the window of a tile's first row starts.
    DEVICE Point corner_of(const product_numbers &p, uint32 row)
    {
        auto along = [&](int a) { return int(peel(row, p.axes[a].out)) * p.axes[a].stride; };
        uint32 y = IS_LINE ? peel(row, p.line_image) : 0;
        const int x = IS_LINE ? peel(y, p.line_row) : along(2);
        y = IS_LINE ? y : along(1);
        const int z = IS_3D ? along(0) : 0;
        return {z - p.axes[0].pad, int(y) - p.axes[1].pad, x - p.axes[2].pad, int(row)};
    }

    DEVICE Point tap_at(const product_numbers &p, uint32 tap)
    {
        const int x = peel(tap, p.axes[2].filter), y = IS_3D ? peel(tap, p.axes[1].filter) : tap;
        return {int(tap) * p.axes[0].dilation, y * p.axes[1].dilation, x * p.axes[2].dilation};
    }

    DEVICE int slices_of(const product_numbers &p)
    {
        return IS_LINE && IS_3D ? p.axes[0].filter.value : 1;
    }

    DEVICE void feed_stretches(const product_numbers &p, const TensorMap &map, Ring<2> ring,
                               int tiles)
    {
        for (int at = blockIdx.x; at < tiles; at += gridDim.x) {
            const Tile tile = tile_at(p, at);
            const Point corner = corner_of(p, tile.row);
            for (int channel = 0; channel < p.channels.value; channel += DEPTH) {
                for (int slice = 0; slice < slices_of(p); slice++, ring.advance()) {
                    ring.claim(p.line_reach * 128);
                    copy_pixels(ring.address(), ring.full(), map,
                                tile.group * p.channels.value + channel, corner,
                                {slice * p.axes[0].dilation});
                }
            }
        }
    }

    DEVICE void feed_left(const product_numbers &p, const TensorMap &map, Ring<STAGES> ring,
                          int tiles)
    {
        for (int at = blockIdx.x; at < tiles; at += gridDim.x) {
            const Tile tile = tile_at(p, at);
            const Point corner = LEFT == LEFT_WINDOWS ? corner_of(p, tile.row) : Point{};
            each_stage(p, [&](int channel, int tap) {
                ring.claim(LEFT_BYTES);
                if constexpr (LEFT == LEFT_WINDOWS)
                    copy_pixels(ring.address(), ring.full(), map,
                                tile.group * p.channels.value + channel, corner, tap_at(p, tap));
                else
                    asm volatile(
                        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::"
                        "complete_tx::bytes [%0], [%1, {%3, %4, %5}], [%2];" ::"r"(ring.address()),
                        "l"(&map), "r"(ring.full()), "r"(channel), "r"(tile.row), "r"(tile.group)
                        : "memory");
                ring.advance();
            });
        }
    }

    DEVICE void feed_weights(const product_numbers &p, const TensorMap &map, Ring<STAGES> ring,
                             int tiles)
    {
        for (int at = blockIdx.x; at < (KEEPS_WEIGHTS ? min(tiles, gridDim.x) : tiles);
             at += gridDim.x) {
            const Tile tile = tile_at(p, at);
            each_stage(p, [&](int channel, int tap) {
                ring.claim(COLUMNS * 128);
                copy_weights(ring.address() + LEFT_BYTES, ring.full(), map,
                             tap * p.channels.value + channel,
                             tile.group * p.columns + tile.column);
                ring.advance();
            });
        }
    }
};
