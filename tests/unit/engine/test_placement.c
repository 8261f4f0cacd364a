/* Buffers share the arena only when their lives do not meet, in random graphs and in networks. */

#include "backend/cpu/cpu.h"
#include "runner.h"
#include "sample.h"
#include "tests/unit/unit.h"

#define GRAPHS 150
#define MOST_VALUES 40
#define CALL_ROWS 6

static uint64_t graph_seed;

static int64_t pick(struct digest *random, size_t count)
{
    digest_add_word(random, count);
    return (int64_t)(random->high % count);
}

static struct value *with_width(struct canvas *c, struct value *x, int64_t width)
{
    return x->shape.dims[1] == width ? x : dense_layer(c, x, width);
}

/* Every value is [rows, width]. */
static struct value *random_step(struct canvas *c, struct digest *random, struct value *x,
                                 struct value *y)
{
    int64_t width = x->shape.dims[1];
    switch (pick(random, 8)) {
    case 0:
        return map1(c->b, MAP_RELU, dense_layer(c, x, 1 + pick(random, 150)));
    case 1:
        return map2(c->b, MAP_ADD, x, with_width(c, y, width));
    case 2:
        return softmax(c, x);
    case 3:
        return ir_concat(c->b, (struct value *[]){x, with_width(c, y, 7)}, 2, 1);
    case 4:
        return ir_slice(c->b, x, 1, width - 1, (width + 1) / 2, -2);
    case 5:
        return ir_cumsum(c->b, map1(c->b, MAP_TANH, x));
    case 6:
        return ir_gather(c->b, x, ir_argsort(c->b, x, false), 1);
    default:
        return ir_scatter(c->b, MAP_ADD, x, ir_argsort(c->b, x, true), with_width(c, y, width), 1);
    }
}

static void draw_random_graph(struct canvas *c)
{
    struct digest random = {graph_seed};
    struct value *values[MOST_VALUES] = {c->in[0], c->in[1]};
    size_t count = 2, wanted = 6 + (size_t)pick(&random, MOST_VALUES - 6);
    for (; count < wanted; count++) {
        struct value *recent = values[count - 1 - (size_t)pick(&random, 2)];
        struct value *any = values[pick(&random, count)];
        values[count] = random_step(c, &random, recent, any);
    }
    give(c, values[count - 1]);
    give(c, values[count - 2]);
    give(c, values[count / 2]);
}

/* Steps that a backend may run at once have one time. */
struct life {
    size_t first, last; /* From 1. */
};

static void touch(struct life *life, size_t now)
{
    life->first = life->first ? life->first : now;
    life->last = max_size(life->last, now);
}

static void touch_all(const struct step *step, struct life *lives, size_t now)
{
    int ids[MAX_STEP_BUFFERS];
    for (int i = step_buffers(step, ids); i-- > 0;)
        touch(&lives[ids[i]], now);
}

static bool is_used_outside(const struct program *program, const struct step *head, int buffer)
{
    for (const struct step *s = program->steps; s < program->steps + program->step_count; s++) {
        int ids[MAX_STEP_BUFFERS];
        for (int i = s <= head || s >= step_after(head) ? step_buffers(s, ids) : 0; i-- > 0;) {
            if (ids[i] == buffer)
                return true;
        }
    }
    return false;
}

/* A loop, or a region as one kernel, uses all that lies outside it at once. */
static void touch_around(const struct program *program, const struct step *head, struct life *lives)
{
    size_t start = (size_t)(head - program->steps) + 1;
    for (const struct step *s = head + 1; s < step_after(head); s++) {
        int ids[MAX_STEP_BUFFERS];
        for (int i = step_buffers(s, ids); i-- > 0;) {
            if (!is_used_outside(program, head, ids[i]))
                continue;
            touch(&lives[ids[i]], start);
            touch(&lives[ids[i]], start + head->body_count);
        }
    }
}

static void find_lives(const struct program *program, struct life *lives)
{
    for (size_t at = 0, now = 0; at < program->step_count; at++) {
        const struct step *step = &program->steps[at];
        now = step->joins_previous ? now : at + 1;
        touch_all(step, lives, now);
        touch_around(program, step, lives);
    }
}

/* Returns how many pairs of buffers share bytes while both live. */
static size_t count_clashes(const struct program *program)
{
    struct life *lives = test_calloc(program->buffer_count, sizeof *lives);
    size_t clashes = 0;
    find_lives(program, lives);
    for (size_t i = 0; i < program->buffer_count; i++) {
        const struct buffer *a = &program->buffers[i];
        if (a->storage != STORAGE_ARENA || !lives[i].first)
            continue;
        assert_true(a->offset + buffer_bytes(a) <= program->arena_bytes);
        for (size_t j = 0; j < i; j++) {
            const struct buffer *b = &program->buffers[j];
            clashes += b->storage == STORAGE_ARENA && lives[i].first <= lives[j].last &&
                       lives[j].first <= lives[i].last && a->offset < b->offset + buffer_bytes(b) &&
                       b->offset < a->offset + buffer_bytes(a);
        }
    }
    test_free(lives);
    return clashes;
}

static void disable_reuse(struct program *program)
{
    program->arena_bytes = 0;
    for (struct buffer *b = program->buffers; b < program->buffers + program->buffer_count; b++) {
        if (b->storage != STORAGE_ARENA)
            continue;
        b->offset = program->arena_bytes;
        program->arena_bytes += align_up(buffer_bytes(b), ARENA_ALIGNMENT);
    }
}

static struct digest digest_of_outputs(const struct sample *s, const struct plan *plan)
{
    struct backend *cpu;
    struct fit fit = {1, STACK_NONE};
    struct digest digest = {0};
    void *outputs[MAX_PORTS];
    assert_int_equal(cpu_backend_open(plan->precision, &cpu, NULL), GPUD_OK);
    assert_true(plan_match(plan, s->arguments, &fit));
    for (size_t i = 0; i < plan->signature->output_count; i++)
        outputs[i] = test_malloc(plan_port_bytes(&plan->outputs[i], fit.units));
    assert_int_equal(run_plan(cpu, plan, fit.units, s->data, outputs, NULL), GPUD_OK);
    for (size_t i = 0; i < plan->signature->output_count; i++) {
        digest_add(&digest, outputs[i], plan_port_bytes(&plan->outputs[i], fit.units));
        test_free(outputs[i]);
    }
    cpu->ops->close(cpu);
    return digest;
}

/* Returns whether the plan reused any memory. */
static bool check(const struct recipe *recipe, int64_t rows, bool for_gpu)
{
    struct sample *s = sample_open(recipe, rows);
    struct plan *plan =
        sample_compile(s, (struct target){for_gpu ? PRECISION_FP16 : PRECISION_FP32, for_gpu, 1e9});
    if (count_clashes(&plan->program) > 0)
        fail_msg("%s, seed %d: live buffers overlap", recipe->name, (int)graph_seed);
    size_t arena_bytes = plan->program.arena_bytes;
    struct digest with_reuse = digest_of_outputs(s, plan);
    disable_reuse(&plan->program);
    if (!digest_equal(with_reuse, digest_of_outputs(s, plan)))
        fail_msg("%s, seed %d: reuse changes the outputs", recipe->name, (int)graph_seed);
    bool reused = arena_bytes < plan->program.arena_bytes;
    plan_free(plan);
    sample_close(s);
    return reused;
}

static const struct recipe random_graph = {
    "random graph", draw_random_graph, {{2, {ROWS, 70}}, {2, {ROWS, 5}}}};

static void reuse_changes_nothing_in_random_graphs(void **state)
{
    size_t reusing = 0;
    for (graph_seed = 1; graph_seed <= GRAPHS; graph_seed++)
        reusing += check(&random_graph, CALL_ROWS, graph_seed % 2);
    assert_true(reusing > GRAPHS / 2);
}

static void reuse_changes_nothing_in_networks(void **state)
{
    for (const struct recipe *recipe = network_recipes; recipe->name; recipe++)
        check(recipe, 2, true);
}

static void a_planted_overlap_is_found(void **state)
{
    graph_seed = 1;
    struct sample *s = sample_open(&random_graph, CALL_ROWS);
    struct plan *plan = sample_compile(s, (struct target){.batch_flops = 1e9});
    for (size_t i = 0; i < plan->program.buffer_count; i++)
        plan->program.buffers[i].offset = 0;
    assert_true(count_clashes(&plan->program) > 0);
    plan_free(plan);
    sample_close(s);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(reuse_changes_nothing_in_random_graphs),
        cmocka_unit_test(reuse_changes_nothing_in_networks),
        cmocka_unit_test(a_planted_overlap_is_found),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
