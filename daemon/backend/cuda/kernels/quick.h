/* quick.h: the second arguments of the quick tier's kernels, which take all of a step as data. Both
 * the host's C and the device's C++ read it. */
#pragma once

#include "call.h"

#define MAX_REGISTERS 80
#define MAX_BYTECODE_OPERATIONS 320
#define MAX_BYTECODE_NUMBERS 960
#define MAX_HEAD_WIDTH 256

enum value_kind {
    VALUE_FLOAT32,
    VALUE_FLOAT16,
    VALUE_BFLOAT16,
    VALUE_FLOAT64,
    VALUE_SIGNED,
    VALUE_UNSIGNED,
    VALUE_BOOL,
};

/* In a register, the half types are float32, and integers are extended to 64 bits. */
struct value_type {
    unsigned char kind, bytes;
};

/* What each takes from `numbers`, in order, is in brackets. An affine sum is its offset, its count
 * of terms, and for each term two packed divisors and a stride: iteration / first % second *
 * stride. An access is a sum, a count of guards, and a sum and a limit for each guard. */
enum opcode {
    CODE_LITERAL, /* [the element] */
    CODE_INDEX,   /* [access] */
    CODE_GUARD,   /* [access] */
    CODE_RANDOM,  /* [access, draw] */
    CODE_LOAD,    /* [access, unit stride, turn stride] */
    CODE_GATHER,  /* [access, unit stride, turn stride, size, stride, fault] */
    CODE_STORE,   /* [access, unit stride, turn stride] */
    CODE_MAP,
    CODE_CAST,
    CODE_WHERE,
    CODE_SHUFFLE,   /* Operand 0 of the lane whose number differs by the bits of `detail`. */
    CODE_PRODUCT,   /* An attention's product of a query and a key. */
    CODE_ROW_START, /* What follows runs for each of the lane's places along the row. */
    CODE_ROW_END,
};

enum operation_flag {
    FLAG_CHECKS_RANGE = 1, /* A load reports an overflow if its value is not finite. */
    FLAG_ONCE_INSIDE = 2,  /* Lanes past the row's end skip it; outside a loop, all but lane 0. */
};

struct operation {
    unsigned char code, flags;
    unsigned char detail; /* A map's enum map_op, or which pointer. */
    unsigned char result, operands[3];
    struct value_type type, operand_type;
    unsigned short numbers; /* Where its own start. */
};

/* A fused kernel. `lanes` neighbouring threads share a row. */
struct bytecode {
    unsigned rows, row_length, lanes, operation_count;
    struct operation operations[MAX_BYTECODE_OPERATIONS];
    long long numbers[MAX_BYTECODE_NUMBERS];
};

struct quick_matrix {
    long long unit_stride, batch_stride, row_stride, column_stride, group_stride;
    unsigned group;
};

/* Its pointers are the query, the key, the value and the result, and then those of `score`, whose
 * last operation gives the score as float32. */
struct quick_attention {
    unsigned heads, queries, keys, depth, width;
    struct value_type type;
    unsigned char zeroes_masked, zeroes_nan;
    struct quick_matrix matrices[4];
    struct bytecode score;
};

/* Its pointers are those of a plain product. */
struct quick_product {
    struct product_numbers numbers;
    struct value_type type; /* Of all but the operands. */
    unsigned char is_conv, has_packets;
};

#define QUICK_TILE_ROWS 16
#define QUICK_TILE_COLUMNS 32

/* Its pointers are the indices, the updates and the result. A thread takes `in_order` updates. */
struct quick_scatter {
    long long outer, size, count, inner, in_order;
    struct quick_matrix indices;
    long long update_unit_stride, out_unit_stride;
    struct value_type update_type, type;
    unsigned op, fault;
};

/* A sort or a scan. Its pointers are the input and the result. */
struct quick_lines {
    long long lines, length, in_unit_stride, out_unit_stride;
    struct value_type type;
    unsigned char is_sort, descending;
};
