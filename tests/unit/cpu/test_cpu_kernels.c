/* Accesses, reductions, gathers and draws, against loops that take one iteration at a time. */
#include <math.h>

#include "rig.h"

static const gpud_dtype numbers[] = {GPUD_FLOAT32,  GPUD_FLOAT64, GPUD_FLOAT16,
                                     GPUD_BFLOAT16, GPUD_INT32,   GPUD_INT64};

static int64_t sum_at(const struct access *access, const struct affine *at, int64_t iteration)
{
    int64_t sum = at->offset;
    for (int d = access->loop_dims - 1; d >= 0; iteration /= access->sizes[d--])
        sum += iteration % access->sizes[d] * at->strides[d];
    return sum;
}

static bool holds_at(const struct access *access, int64_t iteration)
{
    for (int g = 0; g < access->guard_count; g++) {
        int64_t at = sum_at(access, &access->guards[g].at, iteration);
        if (at < 0 || at >= access->guards[g].limit)
            return false;
    }
    return true;
}

static double load_at(const struct rig *rig, const struct instruction *in, int64_t unit,
                      int64_t iteration)
{
    if (!holds_at(in->access, iteration))
        return 0;
    return rig_get(rig, in->buffer, unit, sum_at(in->access, &in->access->at, iteration));
}

/* Any strides and guards over these loop dimensions. `*count` is how many elements it spans. */
static struct access any_access(const int64_t sizes[4], int64_t *count)
{
    struct access access = {.loop_dims = 4, .guard_count = (int)pick(0, 2)};
    *count = 1;
    for (int d = 3; d >= 0; d--) {
        int64_t stride = pick(0, 2) == 0 ? *count : pick(-2, 2);
        access.sizes[d] = sizes[d];
        access.at.strides[d] = stride;
        access.at.offset -= min_i64(stride, 0) * (sizes[d] - 1);
        *count += max_i64(stride, -stride) * (sizes[d] - 1);
        for (int g = 0; g < access.guard_count; g++) {
            access.guards[g].at.strides[d] = pick(0, 1) * pick(-2, 2);
            access.guards[g].at.offset = pick(-2, 9);
            access.guards[g].limit = pick(0, 40);
        }
    }
    return access;
}

/* out = x - max(x) + sum(x * y + w), where w has one element for each row. */
static void check_two_reductions(const int64_t sizes[4], int64_t units, gpud_dtype dtype)
{
    const int64_t rows = sizes[0] * sizes[1], length = sizes[2] * sizes[3],
                  iterations = rows * length;
    struct rig rig = {.units = units};
    int64_t x_count, y_count;
    const int64_t shuffled[4] = {sizes[2], sizes[3], sizes[0], sizes[1]};
    struct access x = any_access(sizes, &x_count);
    struct access y = any_access(pick(0, 3) == 0 ? shuffled : sizes, &y_count);
    struct access w = {2, {rows, length}, {0, {1, 0}}}, store = {2, {rows, length}, {0, {1, rows}}};
    const struct instruction code[] = {
        {OP_LOAD, dtype, .buffer = rig_add(&rig, STORAGE_INPUT, dtype, x_count), &x},
        {OP_LOAD, dtype, .buffer = rig_add(&rig, STORAGE_WEIGHT, dtype, y_count), &y},
        {OP_LOAD, dtype, .buffer = rig_add(&rig, STORAGE_INPUT, dtype, rows), &w, true},
        {OP_REDUCE, dtype, MAP_MAX, {0}, .per_row = true},
        {OP_MAP, dtype, MAP_MUL, {0, 1}},
        {OP_MAP, dtype, MAP_ADD, {4, 2}},
        {OP_REDUCE, dtype, MAP_ADD, {5}, .per_row = true},
        {OP_MAP, dtype, MAP_SUB, {6, 3}, .per_row = true},
        {OP_MAP, dtype, MAP_ADD, {0, 7}},
    };
    int each = rig_add(&rig, STORAGE_OUTPUT, dtype, iterations);
    int totals = rig_add(&rig, STORAGE_OUTPUT, dtype, rows);
    rig_run_rows(&rig, (struct kernel){iterations, length, 9, code}, each, &store, false);
    rig_run_rows(&rig, (struct kernel){iterations, length, 8, code}, totals, &w, true);

    for (int64_t i = 0; i < units * rows; i++) {
        const int64_t unit = i / rows, row = i % rows, first = row * length;
        double greatest = -INFINITY, sum = 0;
        for (int64_t p = first; p < first + length; p++) {
            greatest = fmax(greatest, load_at(&rig, &code[0], unit, p));
            sum += load_at(&rig, &code[0], unit, p) * load_at(&rig, &code[1], unit, p) +
                   load_at(&rig, &code[2], unit, p);
        }
        rig_expect(&rig, totals, unit, row, sum - greatest);
        for (int64_t p = first; p < first + length; p++)
            rig_expect(&rig, each, unit, sum_at(&store, &store.at, p),
                       load_at(&rig, &code[0], unit, p) + sum - greatest);
    }
    rig_free(&rig);
}

static void rows_of_any_length_and_layout_reduce(void **state)
{
    static const int64_t limits[][4] = {
        {5, 5, 5, 5}, {40, 40, 2, 2}, {40, 40, 1, 1}, {2, 2, 60, 60}, {3, 20, 3, 50}, {1, 1, 1, 2},
    };
    for (size_t round = 0; round < 600; round++) {
        int64_t sizes[4];
        for (int d = 0; d < 4; d++)
            sizes[d] = pick(1, limits[round % ARRAY_LEN(limits)][d]);
        check_two_reductions(sizes, pick(1, 4), numbers[pick(0, ARRAY_LEN(numbers) - 1)]);
    }
}

static void indices_and_guards_are_values(void **state)
{
    for (int round = 0; round < 50; round++) {
        const int64_t sizes[4] = {pick(1, 9), pick(1, 9), pick(1, 9), pick(1, 9)};
        const int64_t iterations = sizes[0] * sizes[1] * sizes[2] * sizes[3];
        int64_t unused;
        struct access access = any_access(sizes, &unused);
        const struct instruction code[] = {
            {OP_GUARD, GPUD_BOOL, .access = &access},
            {OP_INDEX, GPUD_INT64, .access = &access},
            {OP_LITERAL, GPUD_INT64, .per_row = true, .literal = UINT64_MAX},
            {OP_MAP, GPUD_INT64, MAP_WHERE, {0, 1, 2}},
        };
        struct rig rig = {.units = 2};
        int out = rig_add(&rig, STORAGE_OUTPUT, GPUD_INT64, iterations);
        rig_run_kernel(&rig, code, ARRAY_LEN(code), out);
        for (int64_t p = 0; p < iterations; p++)
            rig_expect(&rig, out, 1, p,
                       holds_at(&access, p) ? (double)sum_at(&access, &access.at, p) : -1);
        rig_free(&rig);
    }
}

static void a_large_transpose_reaches_every_element(void **state)
{
    const int64_t rows = 141, columns = 300;
    struct access access = {2, {rows, columns}, {0, {1, rows}}};
    struct rig rig = {.units = 3};
    const struct instruction load = {
        OP_LOAD, GPUD_INT16, .buffer = rig_add(&rig, STORAGE_INPUT, GPUD_INT16, rows * columns),
        &access};
    int out = rig_add(&rig, STORAGE_OUTPUT, GPUD_INT16, rows * columns);
    rig_run_kernel(&rig, &load, 1, out);
    for (int64_t unit = 0; unit < rig.units; unit++)
        for (int64_t p = 0; p < rows * columns; p++)
            rig_expect(&rig, out, unit, p, load_at(&rig, &load, unit, p));
    rig_free(&rig);
}

static void a_long_sum_stays_accurate(void **state)
{
    const int64_t length = 20000000;
    struct access store = {1, {length}};
    const struct instruction code[] = {
        {OP_LITERAL, GPUD_FLOAT32, .per_row = true, .literal = 0x3dcccccd},
        {OP_REDUCE, GPUD_FLOAT32, MAP_ADD, {0}, .per_row = true},
    };
    struct rig rig = {.units = 1};
    int out = rig_add(&rig, STORAGE_OUTPUT, GPUD_FLOAT32, 1);
    rig_run_rows(&rig, (struct kernel){length, length, 2, code}, out, &store, true);
    rig_expect(&rig, out, 0, 0, (double)0.1F * (double)length);
    rig_free(&rig);
}

static void a_nan_anywhere_reaches_only_its_rows_extreme(void **state)
{
    const int64_t length = 37;
    struct access load = dense_access(length), store = {1, {length}};
    for (enum map_op op = MAP_MAX; op <= MAP_MIN; op++) {
        struct rig rig = {.units = length + 1};
        int in = rig_add(&rig, STORAGE_INPUT, GPUD_FLOAT32, length);
        int out = rig_add(&rig, STORAGE_OUTPUT, GPUD_FLOAT32, 1);
        for (int64_t i = 0; i < length; i++)
            rig_set(&rig, in, i, i, NAN);
        const struct instruction code[] = {
            {OP_LOAD, GPUD_FLOAT32, .buffer = in, &load},
            {OP_REDUCE, GPUD_FLOAT32, op, {0}, .per_row = true},
        };
        rig_run_rows(&rig, (struct kernel){length, length, 2, code}, out, &store, true);
        for (int64_t i = 0; i <= length; i++)
            assert_int_equal(isnan(rig_get(&rig, out, i, 0)) != 0, i < length);
        rig_free(&rig);
    }
}

static void a_bad_index_faults_only_its_unit(void **state)
{
    static const double indices[4][3] = {{0, 4, -5}, {1, 5, -1}, {2, 3, 99}, {-6, 0, 0}};
    static const uint32_t faults[4] = {0, 7, 0, 7}; /* The 99 is behind a guard. */
    struct rig rig = {.units = 4};
    int table = rig_add(&rig, STORAGE_WEIGHT, GPUD_INT8, 10);
    int in = rig_add(&rig, STORAGE_INPUT, GPUD_INT32, 3),
        out = rig_add(&rig, STORAGE_OUTPUT, GPUD_INT8, 3);
    for (int i = 0; i < 12; i++)
        rig_set(&rig, in, i / 3, i % 3, indices[i / 3][i % 3]);
    struct access load = dense_access(3), base = {1, {3}, {1}, 1, {{{0, {1}}, 2}}};
    const struct instruction code[] = {
        {OP_LOAD, GPUD_INT32, .buffer = in, &load},
        {OP_GATHER, GPUD_INT8, .buffer = table, &base, .gather = {5, 2, 7}},
    };
    rig_run_kernel(&rig, code, ARRAY_LEN(code), out);
    assert_memory_equal(rig.faults, faults, sizeof faults);
    for (int i = 0; i < 12; i++) {
        int64_t index = (int64_t)indices[i / 3][i % 3];
        bool loads = i % 3 < 2 && index >= -5 && index < 5;
        rig_expect(&rig, out, i / 3, i % 3,
                   loads ? rig_get(&rig, table, 0, 1 + (index + 5) % 5 * 2) : 0);
    }
    rig_free(&rig);
}

static void draws_are_uniform_and_differ_by_unit_draw_and_seed(void **state)
{
    const int64_t count = 20000;
    struct access access = dense_access(count);
    struct rig rig = {.units = 2};
    for (int i = 0; i < 3; i++) {
        const struct instruction code = {OP_RANDOM, GPUD_FLOAT32, .access = &access,
                                         .draw = i == 1};
        rig.seed = i == 2;
        rig_run_kernel(&rig, &code, 1, rig_add(&rig, STORAGE_OUTPUT, GPUD_FLOAT32, count));
    }
    double variance = 0, covariances[4] = {0};
    for (int64_t i = 1; i < count; i++) {
        double x = rig_get(&rig, 0, 0, i) - 0.5;
        const double others[4] = {rig_get(&rig, 0, 0, i - 1), rig_get(&rig, 0, 1, i),
                                  rig_get(&rig, 1, 0, i), rig_get(&rig, 2, 0, i)};
        assert_true(fabs(x) < 0.5);
        variance += x * x / (double)count;
        for (int j = 0; j < 4; j++)
            covariances[j] += x * (others[j] - 0.5) / (double)count;
    }
    assert_true(fabs(variance - 1.0 / 12) < 0.003);
    for (int j = 0; j < 4; j++)
        assert_true(fabs(covariances[j]) < 0.003);
    rig_free(&rig);
}

static void a_unit_with_its_own_seed_draws_the_same_at_any_place(void **state)
{
    const int64_t count = 100;
    struct access access = dense_access(count);
    const struct instruction code = {OP_RANDOM, GPUD_FLOAT32, .access = &access};
    struct rig alone = {.units = 1, .seed = 7};
    struct rig batch = {.units = 3, .unit_seeds = (const uint64_t[]){7, 8, 7}};
    rig_run_kernel(&alone, &code, 1, rig_add(&alone, STORAGE_OUTPUT, GPUD_FLOAT32, count));
    rig_run_kernel(&batch, &code, 1, rig_add(&batch, STORAGE_OUTPUT, GPUD_FLOAT32, count));
    for (int64_t i = 0; i < count; i++) {
        rig_expect(&batch, 0, 0, i, rig_get(&alone, 0, 0, i));
        rig_expect(&batch, 0, 2, i, rig_get(&alone, 0, 0, i));
        assert_true(rig_get(&batch, 0, 1, i) != rig_get(&alone, 0, 0, i));
    }
    rig_free(&alone);
    rig_free(&batch);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(rows_of_any_length_and_layout_reduce),
        cmocka_unit_test(indices_and_guards_are_values),
        cmocka_unit_test(a_large_transpose_reaches_every_element),
        cmocka_unit_test(a_long_sum_stays_accurate),
        cmocka_unit_test(a_nan_anywhere_reaches_only_its_rows_extreme),
        cmocka_unit_test(a_bad_index_faults_only_its_unit),
        cmocka_unit_test(draws_are_uniform_and_differ_by_unit_draw_and_seed),
        cmocka_unit_test(a_unit_with_its_own_seed_draws_the_same_at_any_place),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
