/* sample.h: a model written with the builder, and seeded calls of it. */
#pragma once

#include "compiler/compiler.h"

#define SAMPLE_INPUTS 3
#define ROWS (-1)

/* What a sample's function works with. It adds outputs with give(). */
struct canvas {
    struct builder *b;
    struct value *const *in;
    struct value **out;
    size_t out_count;
    struct sample *sample;
    size_t weights_used;
};

struct recipe {
    const char *name;
    void (*draw)(struct canvas *c);
    struct shape inputs[SAMPLE_INPUTS]; /* Up to the first of rank 0. */
    gpud_dtype dtypes[SAMPLE_INPUTS];   /* Default: float32. */
    bool extremes;                      /* The inputs hold zeros, limits, infinities and NaN. */
};

void give(struct canvas *c, struct value *output);

/* Seeded float32 weights, scaled for sums of `terms` terms. */
struct value *weights(struct canvas *c, int64_t terms, struct shape shape);
struct value *dense_layer(struct canvas *c, struct value *x, int64_t width);
struct value *softmax(struct canvas *c, struct value *x);
struct value *swish(struct canvas *c, struct value *x);
struct value *conv(struct canvas *c, struct value *x, int64_t filters, int64_t size,
                   struct conv_geometry geometry);

/* A dense layer over [rows, tokens, width], as [rows, count, tokens, size]. */
struct value *heads(struct canvas *c, struct value *x, int64_t count, int64_t size);

struct sample {
    struct source source;
    const struct recipe *recipe;
    struct port inputs[SAMPLE_INPUTS], outputs[MAX_PORTS];
    struct argument arguments[SAMPLE_INPUTS];
    const void *data[SAMPLE_INPUTS];
    float *weights[MAX_PORTS];
    struct region memory;
};

/* These fail the test rather than return an error. */
struct sample *sample_open(const struct recipe *recipe, int64_t rows);
void sample_close(struct sample *s);
struct plan *sample_compile(const struct sample *s, struct target target);

struct answer {
    size_t count;
    gpud_dtype dtypes[MAX_PORTS];
    size_t elements[MAX_PORTS];
    void *data[MAX_PORTS]; /* The sample owns them. */
};

gpud_status sample_run(struct sample *s, struct backend *backend, struct target target,
                       struct answer *out, gpud_error *err);

/* Why `got` is not within `tolerance` of `expected`, element by element, or NULL. The tolerance is
 * relative to an element's size plus the output's root mean square. Integers must be equal, and
 * NaN and infinities must be in the same places. */
const char *answer_mismatch(const struct answer *got, const struct answer *expected,
                            double tolerance);

/* recipes.c and rewrite_recipes.c */
extern const struct recipe type_recipes[], network_recipes[], rewrite_recipes[];
const struct recipe *recipe_named(const char *name);
