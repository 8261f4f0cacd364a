/* Products, scatters, sorts and scans, against plain loops. */
#include <math.h>

#include "rig.h"

static const gpud_dtype floats[] = {GPUD_FLOAT32, GPUD_FLOAT64, GPUD_FLOAT16, GPUD_BFLOAT16};

static enum storage any_storage(void)
{
    return pick(0, 1) ? STORAGE_WEIGHT : STORAGE_INPUT;
}

/* The output starts as NaN, as a neighbour may have left it. */
static struct epilogue any_epilogue(struct rig *rig, gpud_dtype dtype, int64_t rows,
                                    int64_t columns)
{
    struct epilogue epilogue = {.out = rig_add(rig, STORAGE_OUTPUT, dtype, rows * columns)};
    epilogue.bias = pick(0, 1) ? rig_add(rig, STORAGE_WEIGHT, dtype, columns) : NO_BUFFER;
    epilogue.addend = pick(0, 1) ? rig_add(rig, STORAGE_INPUT, dtype, rows * columns) : NO_BUFFER;
    epilogue.activation = pick(0, 1) ? MAP_RELU : MAP_NONE;
    epilogue.tf32 = dtype == GPUD_FLOAT32 && pick(0, 2) == 0;
    for (int64_t i = 0; i < rig->units * rows * columns; i++)
        rig_set(rig, epilogue.out, 0, i, NAN);
    return epilogue;
}

static void expect_sum(const struct rig *rig, const struct epilogue *epilogue, int64_t unit,
                       int64_t index, int64_t column, double sum)
{
    if (epilogue->bias != NO_BUFFER)
        sum += rig_get(rig, epilogue->bias, unit, column);
    if (epilogue->addend != NO_BUFFER)
        sum += rig_get(rig, epilogue->addend, unit, index);
    rig_expect(rig, epilogue->out, unit, index,
               epilogue->activation == MAP_RELU ? fmax(sum, 0) : sum);
}

static struct matrix any_matrix(struct rig *rig, gpud_dtype dtype, int64_t batches, int64_t rows,
                                int64_t columns)
{
    const int64_t gap = pick(0, 2) / 2;
    struct matrix x = {.offset = gap, .row_stride = columns + gap, .column_stride = 1};
    int64_t span = rows * x.row_stride;
    if (pick(0, 2) == 0) {
        x.row_stride = 1;
        x.column_stride = rows + gap;
        span = columns * x.column_stride;
    }
    x.batch_stride = pick(0, 1) * span;
    x.buffer = rig_add(rig, any_storage(), dtype, gap + span + (batches - 1) * x.batch_stride);
    return x;
}

static double matrix_at(const struct rig *rig, const struct matrix *x, int64_t unit, int64_t batch,
                        int64_t row, int64_t column)
{
    return rig_get(rig, x->buffer, unit,
                   x->offset + batch * x->batch_stride + row * x->row_stride +
                       column * x->column_stride);
}

static void matmuls_match_plain_loops(void **state)
{
    static const int64_t limits[][3] = {{2, 2, 2},   {5, 5, 5},   {1, 9, 9},  {600, 3, 3},
                                        {3, 600, 3}, {3, 3, 600}, {4, 40, 70}};
    for (size_t round = 0; round < 900; round++) {
        const int64_t *limit = limits[round % ARRAY_LEN(limits)];
        const gpud_dtype dtype = floats[pick(0, 5) % 4];
        struct rig rig = {.units = pick(1, 3)};
        struct matmul p = {pick(1, 2), pick(1, limit[0]), pick(1, limit[1]), pick(1, limit[2])};
        p.left = any_matrix(&rig, dtype, p.batches, p.m, p.k);
        p.right = any_matrix(&rig, dtype, p.batches, p.k, p.n);
        p.epilogue = any_epilogue(&rig, dtype, p.batches * p.m, p.n);
        rig_run(&rig, (struct step){STEP_MATMUL, .matmul = p});
        for (int64_t unit = 0; unit < rig.units; unit++) {
            for (int64_t i = 0; i < p.batches * p.m * p.n; i++) {
                const int64_t batch = i / p.n / p.m, row = i / p.n % p.m, column = i % p.n;
                double sum = 0;
                for (int64_t k = 0; k < p.k; k++)
                    sum += matrix_at(&rig, &p.left, unit, batch, row, k) *
                           matrix_at(&rig, &p.right, unit, batch, k, column);
                expect_sum(&rig, &p.epilogue, unit, i, column, sum);
            }
        }
        rig_free(&rig);
    }
}

static void tf32_keeps_ten_bits_of_each_operand(void **state)
{
    struct rig rig = {.units = 1};
    struct matrix x = {rig_add(&rig, STORAGE_INPUT, GPUD_FLOAT32, 1), 0, 0, 1, 1};
    int out = rig_add(&rig, STORAGE_OUTPUT, GPUD_FLOAT32, 1);
    rig_set(&rig, x.buffer, 0, 0, 1 + 0x1p-10 + 0x1p-13);
    struct matmul p = {1, 1, 1, 1, x, x, {out, NO_BUFFER, NO_BUFFER, .tf32 = true}};
    rig_run(&rig, (struct step){STEP_MATMUL, .matmul = p});
    rig_expect(&rig, out, 0, 0, (1 + 0x1p-10) * (1 + 0x1p-10));
    rig_free(&rig);
}

static int64_t volume(const int64_t size[CONV_AXES])
{
    return size[0] * size[1] * size[2];
}

static struct conv any_conv(int64_t widest)
{
    const int64_t groups = pick(1, 3), most = pick(0, 1) ? 3 : 1;
    struct conv c = {.images = pick(1, 2), .geometry.groups = groups};
    c.in_channels = groups * pick(1, most);
    c.out_channels = groups * pick(1, most);
    const int64_t reach = pick(0, 3) == 0 ? 0 : 2;
    for (int a = 0; a < CONV_AXES; a++) {
        c.filter_size[a] = 1 + pick(0, reach);
        c.geometry.strides[a] = 1 + pick(0, 3) / 3;
        c.geometry.dilations[a] = pick(1, 2);
        c.geometry.pads[a] = pick(0, reach);
        int64_t span = (c.filter_size[a] - 1) * c.geometry.dilations[a] + 1;
        int64_t slack = span - 2 * c.geometry.pads[a];
        c.in_size[a] = max_i64(slack, pick(1, a == 2 ? widest : 3));
        c.out_size[a] = (c.in_size[a] - slack) / c.geometry.strides[a] + 1;
    }
    return c;
}

static double conv_at(const struct rig *rig, const struct conv *c, int64_t unit, int64_t pixel,
                      int64_t filter)
{
    const int64_t depth = c->in_channels / c->geometry.groups, taps = volume(c->filter_size);
    const int64_t first = filter / (c->out_channels / c->geometry.groups) * depth;
    double sum = 0;
    for (int64_t tap = 0; tap < taps; tap++) {
        int64_t p = pixel, t = tap, in = 0, stride = 1;
        bool inside = true;
        for (int a = CONV_AXES - 1; a >= 0; a--) {
            int64_t at = p % c->out_size[a] * c->geometry.strides[a] - c->geometry.pads[a] +
                         t % c->filter_size[a] * c->geometry.dilations[a];
            inside &= at >= 0 && at < c->in_size[a];
            in += at * stride;
            stride *= c->in_size[a];
            p /= c->out_size[a];
            t /= c->filter_size[a];
        }
        for (int64_t i = 0; inside && i < depth; i++)
            sum += rig_get(rig, c->in, unit, (p * stride + in) * c->in_channels + first + i) *
                   rig_get(rig, c->filters, unit, (filter * taps + tap) * depth + i);
    }
    return sum;
}

static void convs_match_plain_loops(void **state)
{
    for (int round = 0; round < 400; round++) {
        const gpud_dtype dtype = floats[pick(0, 5) % 4];
        struct rig rig = {.units = pick(1, 2)};
        struct conv c = any_conv(round % 20 == 0 ? 100 : 5);
        const int64_t pixels = c.images * volume(c.out_size), n = c.out_channels;
        c.in = rig_add(&rig, any_storage(), dtype, c.images * volume(c.in_size) * c.in_channels);
        c.filters = rig_add(&rig, any_storage(), dtype,
                            n * volume(c.filter_size) * c.in_channels / c.geometry.groups);
        c.epilogue = any_epilogue(&rig, dtype, pixels, n);
        rig_run(&rig, (struct step){STEP_CONV, .conv = c});
        for (int64_t unit = 0; unit < rig.units; unit++)
            for (int64_t i = 0; i < pixels * n; i++)
                expect_sum(&rig, &c.epilogue, unit, i, i % n,
                           conv_at(&rig, &c, unit, i / n, i % n));
        rig_free(&rig);
    }
}

static int add_values(struct rig *rig, gpud_dtype dtype, int64_t count, const double *values)
{
    int buffer = rig_add(rig, STORAGE_INPUT, dtype, count);
    for (int64_t i = 0; i < rig->units * count; i++)
        rig_set(rig, buffer, 0, i, values[i]);
    return buffer;
}

static void expect_values(const struct rig *rig, int buffer, const double *values)
{
    for (int64_t i = 0; i < rig->units * rig->buffers[buffer].count; i++)
        rig_expect(rig, buffer, 0, i, values[i]);
}

static void a_scatter_goes_in_order_and_skips_bad_indices(void **state)
{
    static const struct {
        enum map_op op;
        double result[8];
    } cases[] = {
        {MAP_NONE, {1, 6, 7, 8, 1, 2, 3, 9}},
        {MAP_ADD, {1, 8, 15, 12, 1, 2, 3, 13}},
    };
    for (size_t c = 0; c < ARRAY_LEN(cases); c++) {
        struct rig rig = {.units = 2};
        struct scatter s = {.outer = 1, 2, 2, 2, cases[c].op, .fault = 3};
        s.out = add_values(&rig, GPUD_FLOAT16, 4, (double[]){1, 2, 3, 4, 1, 2, 3, 4});
        s.indices = (struct matrix){.batch_stride = 4, .row_stride = 2, .column_stride = 1};
        s.indices.buffer =
            add_values(&rig, GPUD_INT64, 4, (double[]){1, 0, -1, 1, 2, 1, -3, 0x1p62});
        s.updates = add_values(&rig, GPUD_FLOAT16, 4, (double[]){5, 6, 7, 8, 9, 9, 9, 9});
        rig_run(&rig, (struct step){STEP_SCATTER, .scatter = s});
        expect_values(&rig, s.out, cases[c].result);
        assert_int_equal(rig.faults[0], 0);
        assert_int_equal(rig.faults[1], 3);
        rig_free(&rig);
    }
}

static void a_sort_keeps_ties_in_order_and_takes_nan_as_greatest(void **state)
{
    static const struct {
        gpud_dtype dtype;
        bool descending;
        double values[7], order[7];
    } cases[] = {
        {GPUD_FLOAT32, false, {0, -NAN, -0.0, -2, INFINITY, -1, 0}, {3, 5, 0, 2, 6, 4, 1}},
        {GPUD_FLOAT16, true, {0, NAN, -0.0, -2, INFINITY, -1, 0}, {1, 4, 0, 2, 6, 5, 3}},
        {GPUD_INT8, false, {3, -1, 3, -128, 127, 0, -1}, {3, 1, 6, 5, 0, 2, 4}},
        {GPUD_UINT64, true, {3, 0x1p63, 3, 0, 9, 0, 1}, {1, 4, 0, 2, 6, 3, 5}},
    };
    for (size_t c = 0; c < ARRAY_LEN(cases); c++) {
        struct rig rig = {.units = 1};
        struct lines l = {.lines = 1, .length = 7, .descending = cases[c].descending};
        l.in = add_values(&rig, cases[c].dtype, 7, cases[c].values);
        l.out = rig_add(&rig, STORAGE_OUTPUT, GPUD_INT64, 7);
        rig_run(&rig, (struct step){STEP_SORT, .lines = l});
        expect_values(&rig, l.out, cases[c].order);
        rig_free(&rig);
    }
}

static void a_scan_starts_anew_on_each_line(void **state)
{
    static const gpud_dtype dtypes[] = {GPUD_FLOAT32, GPUD_INT8};
    for (size_t c = 0; c < ARRAY_LEN(dtypes); c++) {
        struct rig rig = {.units = 2};
        struct lines l = {.lines = 2, .length = 2};
        l.in = add_values(&rig, dtypes[c], 4, (double[]){1, 2, 3, -4, 100, 100, 7, 8});
        l.out = rig_add(&rig, STORAGE_OUTPUT, dtypes[c], 4);
        rig_run(&rig, (struct step){STEP_SCAN, .lines = l});
        expect_values(&rig, l.out, (double[]){1, 3, 3, -1, 100, 200, 7, 15});
        rig_free(&rig);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(matmuls_match_plain_loops),
        cmocka_unit_test(tf32_keeps_ten_bits_of_each_operand),
        cmocka_unit_test(convs_match_plain_loops),
        cmocka_unit_test(a_scatter_goes_in_order_and_skips_bad_indices),
        cmocka_unit_test(a_sort_keeps_ties_in_order_and_takes_nan_as_greatest),
        cmocka_unit_test(a_scan_starts_anew_on_each_line),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
