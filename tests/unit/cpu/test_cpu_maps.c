/* The operations on single elements, at the edges that ir/ops.h defines. */
#include <float.h>
#include <math.h>

#include "rig.h"

/* Enough elements for both a vector loop and its tail. */
#define COUNT 35

static void run_map(struct rig *rig, enum map_op op, int out)
{
    struct access access = dense_access(rig->buffers[out].count);
    int last = map_ops[op].operands - 1;
    const struct instruction code[] = {
        {OP_LOAD, rig->buffers[0].dtype, .buffer = 0, &access},
        {OP_LOAD, rig->buffers[last].dtype, .buffer = last, &access},
        {OP_MAP, rig->buffers[out].dtype, op, {0, 1}},
    };
    rig_run_kernel(rig, code, ARRAY_LEN(code), out);
}

static void edge_cases_have_their_defined_results(void **state)
{
    static const struct {
        enum map_op op;
        gpud_dtype dtype;
        double x, y, result;
    } cases[] = {
        {MAP_ADD, GPUD_INT8, 127, 1, -128},
        {MAP_SUB, GPUD_UINT16, 0, 1, 65535},
        {MAP_MUL, GPUD_INT32, 65536, 65536, 0},
        {MAP_NEG, GPUD_INT64, -0x1p63, 0, -0x1p63},
        {MAP_ABS, GPUD_INT16, -32768, 0, -32768},
        {MAP_DIV, GPUD_INT32, -7, 2, -3},
        {MAP_DIV, GPUD_INT32, 7, 0, 0},
        {MAP_DIV, GPUD_INT64, -0x1p63, -1, -0x1p63},
        {MAP_DIV, GPUD_UINT64, 0x1p63, 2, 0x1p62},
        {MAP_REM, GPUD_INT64, -0x1p63, -1, 0},
        {MAP_REM, GPUD_INT8, -7, 3, -1},
        {MAP_REM, GPUD_UINT8, 7, 0, 0},
        {MAP_REM, GPUD_FLOAT32, -7.5, 2, -1.5},
        {MAP_POW, GPUD_INT32, -3, 3, -27},
        {MAP_POW, GPUD_INT32, -1, -3, -1},
        {MAP_POW, GPUD_INT32, 2, -1, 0},
        {MAP_POW, GPUD_INT32, 0, -1, 0},
        {MAP_POW, GPUD_FLOAT32, -2, 3, -8},
        {MAP_SHL, GPUD_UINT8, 3, 7, 128},
        {MAP_SHL, GPUD_UINT64, 1, 64, 0},
        {MAP_SHR, GPUD_INT8, -1, 1, 127},
        {MAP_SHR, GPUD_INT32, -1, -1, 0},
        {MAP_NOT, GPUD_BOOL, 1, 0, 0},
        {MAP_NOT, GPUD_UINT8, 1, 0, 254},
        {MAP_XOR, GPUD_BOOL, 1, 1, 0},
        {MAP_MAX, GPUD_UINT64, 0x1p63, 1, 0x1p63},
        {MAP_MAX, GPUD_FLOAT32, NAN, 1, NAN},
        {MAP_MAX, GPUD_FLOAT64, 1, NAN, NAN},
        {MAP_MIN, GPUD_FLOAT16, 1, NAN, NAN},
        {MAP_RELU, GPUD_FLOAT32, NAN, 0, NAN},
        {MAP_RELU, GPUD_INT8, -1, 0, 0},
        {MAP_ROUND, GPUD_FLOAT32, 2.5, 0, 2},
        {MAP_FLOOR, GPUD_BFLOAT16, -0.5, 0, -1},
        {MAP_SIGMOID, GPUD_FLOAT32, -1000, 0, 0},
        {MAP_SIGMOID, GPUD_FLOAT32, INFINITY, 0, 1},
        {MAP_EXP, GPUD_FLOAT32, -INFINITY, 0, 0},
        {MAP_EXP, GPUD_FLOAT32, NAN, 0, NAN},
        {MAP_TANH, GPUD_FLOAT32, NAN, 0, NAN},
        {MAP_ERF, GPUD_FLOAT32, NAN, 0, NAN},
        {MAP_LOG, GPUD_FLOAT32, 0, 0, -INFINITY},
        {MAP_LT, GPUD_UINT64, 1, 0x1p63, 1},
        {MAP_LT, GPUD_INT64, -1, 1, 1},
        {MAP_LE, GPUD_FLOAT32, NAN, 1, 0},
        {MAP_EQ, GPUD_FLOAT64, 0, -0.0, 1},
    };
    for (size_t c = 0; c < ARRAY_LEN(cases); c++) {
        struct rig rig = {.units = 1};
        int x = rig_add(&rig, STORAGE_INPUT, cases[c].dtype, COUNT);
        int y = rig_add(&rig, STORAGE_INPUT, cases[c].dtype, COUNT);
        bool compares = map_ops[cases[c].op].applies == COMPARES;
        int out = rig_add(&rig, STORAGE_OUTPUT, compares ? GPUD_BOOL : cases[c].dtype, COUNT);
        for (int i = 0; i < COUNT; i++) {
            rig_set(&rig, x, 0, i, cases[c].x);
            rig_set(&rig, y, 0, i, cases[c].y);
        }
        run_map(&rig, cases[c].op, out);
        for (int i = 0; i < COUNT; i++) {
            double found = rig_get(&rig, out, 0, i);
            if (found != cases[c].result && !(isnan(found) && isnan(cases[c].result)))
                fail_msg("%s(%g, %g) in %s is %g", map_ops[cases[c].op].name, cases[c].x,
                         cases[c].y, dtype_name(cases[c].dtype), found);
        }
        rig_free(&rig);
    }
}

static double sigmoid(double x)
{
    return 1 / (1 + exp(-x));
}

static void functions_are_within_four_units_in_the_last_place(void **state)
{
    static const struct {
        enum map_op op;
        double (*exact)(double);
    } cases[] = {
        {MAP_SQRT, sqrt},   {MAP_EXP, exp},     {MAP_EXPM1, expm1},     {MAP_LOG, log},
        {MAP_LOG1P, log1p}, {MAP_ERF, erf},     {MAP_SIGMOID, sigmoid}, {MAP_SIN, sin},
        {MAP_COS, cos},     {MAP_TAN, tan},     {MAP_ASIN, asin},       {MAP_ACOS, acos},
        {MAP_ATAN, atan},   {MAP_SINH, sinh},   {MAP_COSH, cosh},       {MAP_TANH, tanh},
        {MAP_ASINH, asinh}, {MAP_ACOSH, acosh}, {MAP_ATANH, atanh},     {MAP_CEIL, ceil},
    };
    const int64_t count = 5000;
    for (size_t c = 0; c < ARRAY_LEN(cases); c++) {
        struct rig rig = {.units = 1};
        int in = rig_add(&rig, STORAGE_INPUT, GPUD_FLOAT32, count);
        int out = rig_add(&rig, STORAGE_OUTPUT, GPUD_FLOAT32, count);
        for (int64_t i = 0; i < count; i++)
            rig_set(&rig, in, 0, i, ldexp((double)pick(-999999, 999999), (int)pick(-30, -14)));
        run_map(&rig, cases[c].op, out);
        for (int64_t i = 0; i < count; i++) {
            double x = rig_get(&rig, in, 0, i), exact = cases[c].exact(x);
            double found = rig_get(&rig, out, 0, i);
            if (isnan(exact) ? !isnan(found)
                             : !(fabs(found - exact) <= 4 * FLT_EPSILON * fabs(exact)))
                fail_msg("%s(%.9g) is %.9g, not %.9g", map_ops[cases[c].op].name, x, found, exact);
        }
        rig_free(&rig);
    }
}

static void check_cast(gpud_dtype from, gpud_dtype to)
{
    static const double values[] = {0,       1,   -1,   0.1,    -2.7,    255.9, 300,      2049,
                                    65520.0, 3e9, -3e9, 0x1p63, -0x1p63, 1e30,  INFINITY, NAN};
    struct rig rig = {.units = 1};
    int in = rig_add(&rig, STORAGE_INPUT, from, ARRAY_LEN(values));
    int out = rig_add(&rig, STORAGE_OUTPUT, to, ARRAY_LEN(values));
    for (size_t i = 0; i < ARRAY_LEN(values); i++)
        rig_set(&rig, in, 0, (int64_t)i, values[i]);
    run_map(&rig, MAP_CAST, out);
    for (size_t i = 0; i < ARRAY_LEN(values); i++) {
        uint64_t element = 0;
        if (dtype_is_float(from) || dtype_is_float(to))
            element_set_float(to, &element, 0, element_get_float(from, rig.data[in], i));
        else
            element_set_int(to, &element, 0, element_get_int(from, rig.data[in], i));
        rig_expect(&rig, out, 0, (int64_t)i, element_get_float(to, &element, 0));
    }
    rig_free(&rig);
}

static void casts_between_all_types_are_those_of_single_elements(void **state)
{
    for (gpud_dtype from = GPUD_FLOAT32; from <= GPUD_BFLOAT16; from++)
        for (gpud_dtype to = GPUD_FLOAT32; to <= GPUD_BFLOAT16; to++)
            if (dtype_size(from) > 0 && dtype_size(to) > 0)
                check_cast(from, to);
}

static void only_a_cast_rounds_a_half_type(void **state)
{
    for (int casts = 0; casts < 2; casts++) {
        const struct instruction code[] = {
            {OP_LITERAL, GPUD_FLOAT16, .literal = float16_from_float(2048)},
            {OP_LITERAL, GPUD_FLOAT16, .literal = float16_from_float(1)},
            {OP_MAP, GPUD_FLOAT16, MAP_ADD, {0, 1}},
            {OP_MAP, GPUD_FLOAT16, casts ? MAP_CAST : MAP_ABS, {2}},
            {OP_MAP, GPUD_FLOAT16, MAP_SUB, {3, 0}},
        };
        struct rig rig = {.units = 1};
        int out = rig_add(&rig, STORAGE_OUTPUT, GPUD_FLOAT16, 1);
        rig_run_kernel(&rig, code, ARRAY_LEN(code), out);
        rig_expect(&rig, out, 0, 0, casts ? 0 : 1);
        rig_free(&rig);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(edge_cases_have_their_defined_results),
        cmocka_unit_test(functions_are_within_four_units_in_the_last_place),
        cmocka_unit_test(casts_between_all_types_are_those_of_single_elements),
        cmocka_unit_test(only_a_cast_rounds_a_half_type),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
