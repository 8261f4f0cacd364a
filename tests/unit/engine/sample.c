#include "sample.h"

#include <float.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "runner.h"
#include "tests/unit/unit.h"

static void *allocate(struct sample *s, size_t count, size_t element_bytes)
{
    void *memory = region_alloc(&s->memory, count, element_bytes);
    if (!memory)
        abort();
    return memory;
}

/* In [-1, 1). */
static double noise(uint64_t stream, size_t index)
{
    struct digest d = {stream};
    digest_add_word(&d, index);
    return (double)(d.high >> 11) * 0x1p-52 - 1;
}

void give(struct canvas *c, struct value *output)
{
    c->out[c->out_count++] = output;
}

struct value *weights(struct canvas *c, int64_t terms, struct shape shape)
{
    float **data = &c->sample->weights[c->weights_used++];
    size_t count = (size_t)shape_count(&shape);
    if (!*data) {
        *data = allocate(c->sample, count, sizeof(float));
        for (size_t i = 0; i < count; i++)
            (*data)[i] = (float)(noise(c->weights_used, i) * sqrt(3.0 / (double)terms));
    }
    return ir_weight(c->b, GPUD_FLOAT32, shape, *data);
}

struct value *dense_layer(struct canvas *c, struct value *x, int64_t width)
{
    int64_t k = x->shape.dims[x->shape.rank - 1];
    struct value *product = ir_matmul(c->b, x, weights(c, k, SHAPE(k, width)));
    return map2(c->b, MAP_ADD, product, weights(c, 16, SHAPE(width)));
}

struct value *softmax(struct canvas *c, struct value *x)
{
    unsigned last = 1U << x->shape.rank >> 1;
    struct value *e =
        map1(c->b, MAP_EXP, map2(c->b, MAP_SUB, x, ir_reduce(c->b, MAP_MAX, x, last)));
    return map2(c->b, MAP_DIV, e, ir_reduce(c->b, MAP_ADD, e, last));
}

struct value *conv(struct canvas *c, struct value *x, int64_t filters, int64_t size,
                   struct conv_geometry geometry)
{
    int64_t depth = x->shape.dims[4] / geometry.groups, slices = x->shape.dims[1] > 1 ? 2 : 1;
    struct value *w =
        weights(c, slices * size * size * depth, SHAPE(filters, slices, size, size, depth));
    return map2(c->b, MAP_ADD, ir_conv(c->b, x, w, &geometry), weights(c, 16, SHAPE(filters)));
}

struct value *swish(struct canvas *c, struct value *x)
{
    return map2(c->b, MAP_MUL, x, map1(c->b, MAP_SIGMOID, x));
}

struct value *heads(struct canvas *c, struct value *x, int64_t count, int64_t size)
{
    struct shape split = SHAPE(x->shape.dims[0], x->shape.dims[1], count, size);
    return ir_move_axis(c->b, ir_reshape(c->b, dense_layer(c, x, count * size), split), 2, 1);
}

static size_t draw(struct sample *s, struct builder *b, struct value *const *inputs,
                   struct value **outputs)
{
    struct canvas canvas = {b, inputs, outputs, .sample = s};
    s->recipe->draw(&canvas);
    return canvas.out_count;
}

static void lower(const struct source *self, struct builder *b, struct value *const *inputs,
                  struct value **outputs)
{
    draw(CONTAINER_OF(self, struct sample, source), b, inputs, outputs);
}

static void fill(void *data, const struct argument *argument, size_t input, bool extremes)
{
    static const double specials[] = {0,  -0.0, 1,    -1,    2,        0.5, 2.5,
                                      -7, 63,   1e30, -1e30, INFINITY, NAN};
    gpud_dtype dtype = argument->dtype;
    for (size_t i = 0; i < (size_t)shape_count(&argument->shape); i++) {
        double x = noise(1000 + input, i);
        size_t special = (input ? i / ARRAY_LEN(specials) : i) % ARRAY_LEN(specials);
        if (extremes && i < ARRAY_LEN(specials) * ARRAY_LEN(specials))
            x = specials[special];
        else if (!dtype_is_float(dtype))
            x = floor(x * (dtype == GPUD_BOOL ? 1 : 5));
        if (!dtype_is_float(dtype) && fabs(x) > 1e9)
            element_set_extreme(dtype, (char *)data + i * dtype_size(dtype), x > 0);
        else
            element_set_float(dtype, data, i, x);
    }
}

struct sample *sample_open(const struct recipe *recipe, int64_t rows)
{
    struct sample *s = calloc(1, sizeof *s);
    struct builder *b = builder_create(false);
    if (!recipe || !s || !b)
        abort();
    s->recipe = recipe;
    struct value *inputs[SAMPLE_INPUTS], *outputs[MAX_PORTS];
    size_t count = 0;
    for (; count < SAMPLE_INPUTS && recipe->inputs[count].rank > 0; count++) {
        struct argument *a = &s->arguments[count];
        a->dtype = recipe->dtypes[count] ? recipe->dtypes[count] : GPUD_FLOAT32;
        a->shape = recipe->inputs[count];
        s->inputs[count] = (struct port){"x", a->dtype, .shape = a->shape};
        for (int axis = 0; axis < a->shape.rank; axis++)
            a->shape.dims[axis] = a->shape.dims[axis] == ROWS ? rows : a->shape.dims[axis];
        void *data = allocate(s, (size_t)shape_count(&a->shape), dtype_size(a->dtype));
        fill(data, a, count, recipe->extremes);
        a->data = s->data[count] = data;
        inputs[count] = ir_input(b, count, a->dtype, a->shape);
    }
    s->source = (struct source){{count, draw(s, b, inputs, outputs), s->inputs, s->outputs}, lower};
    for (size_t i = 0; i < s->source.signature.output_count; i++)
        s->outputs[i] = (struct port){"y", outputs[i]->dtype, .any_rank = true};
    builder_free(b);
    return s;
}

void sample_close(struct sample *s)
{
    region_free(&s->memory);
    free(s);
}

struct plan *sample_compile(const struct sample *s, struct target target)
{
    struct plan *plan = NULL;
    gpud_error err;
    if (compile(&s->source, &target, s->arguments, &plan, &err) != GPUD_OK)
        fail_msg("%s: %s", s->recipe->name, err.message);
    if (!plan)
        abort();
    return plan;
}

gpud_status sample_run(struct sample *s, struct backend *backend, struct target target,
                       struct answer *out, gpud_error *err)
{
    struct plan *plan = sample_compile(s, target);
    struct fit fit = {1, STACK_NONE};
    assert_true(plan_match(plan, s->arguments, &fit));
    out->count = s->source.signature.output_count;
    for (size_t i = 0; i < out->count; i++) {
        size_t bytes = plan_port_bytes(&plan->outputs[i], fit.units);
        out->dtypes[i] = plan->outputs[i].dtype;
        out->elements[i] = bytes / dtype_size(out->dtypes[i]);
        out->data[i] = allocate(s, bytes, 1);
    }
    gpud_status status = run_plan(backend, plan, fit.units, s->data, out->data, err);
    plan_free(plan);
    return status;
}

/* Larger elements would swamp a mean, and are only compared one by one. */
#define ORDINARY_SIZE 1e3

/* Of the elements of ordinary size. */
static double root_mean_square(gpud_dtype dtype, const void *data, size_t count)
{
    double sum = 0;
    for (size_t i = 0; i < count; i++) {
        double x = element_get_float(dtype, data, i);
        sum += fabs(x) < ORDINARY_SIZE ? x * x : 0;
    }
    return sqrt(sum / (double)max_size(count, 1));
}

/* Single elements of a network in bf16 can be far off, but not many of them. */
#define MOST_MEAN_ERROR 2e-2

const char *answer_mismatch(const struct answer *got, const struct answer *expected,
                            double tolerance)
{
    static char why[160];
    for (size_t o = 0; o < expected->count; o++) {
        gpud_dtype dtype = expected->dtypes[o];
        if (got->dtypes[o] != dtype || got->elements[o] != expected->elements[o])
            return "the types or sizes differ";
        double scale = root_mean_square(dtype, expected->data[o], expected->elements[o]);
        double allowed = fmax(tolerance, dtype_is_half(dtype) ? 0x1p-7 : 0);
        double squares = 0;
        for (size_t i = 0; i < expected->elements[o]; i++) {
            double x = element_get_float(dtype, got->data[o], i);
            double y = element_get_float(dtype, expected->data[o], i);
            bool same = x == y || (isnan(x) && isnan(y)) ||
                        (isfinite(y) && fabs(x - y) <= allowed * (fabs(y) + scale) + FLT_MIN);
            if (!dtype_is_float(dtype))
                same = element_get_int(dtype, got->data[o], i) ==
                       element_get_int(dtype, expected->data[o], i);
            if (!same) {
                snprintf(why, sizeof why, "output %zu, element %zu: %.9g, not %.9g", o, i, x, y);
                return why;
            }
            squares += fabs(y) < ORDINARY_SIZE && x != y ? (x - y) * (x - y) : 0;
        }
        const double error = sqrt(squares / (double)expected->elements[o]) / scale;
        if (error > MOST_MEAN_ERROR) {
            snprintf(why, sizeof why, "output %zu is off by %.3g of its norm", o, error);
            return why;
        }
    }
    return NULL;
}
