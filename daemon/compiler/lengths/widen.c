/* widen.c: chooses a padded plan's capacities, and the sizes at which the model is probed. */
#include <stdlib.h>
#include <string.h>

#include "compiler/lengths/layout.h"
#include "compiler/lengths/probing.h"

#define MAX_SYMBOLS 8
#define BISECTIONS 8

/* Some models take only multiples of a power of two. */
#define MAX_GRAIN 64

/* The sizes of the symbols. Dynamic axes with one name and one size are one symbol. */
struct point {
    int64_t sizes[MAX_SYMBOLS];
};

struct widening {
    struct lowering_request request;
    struct argument arguments[MAX_PORTS];
    int8_t symbols[MAX_PORTS][MAX_RANK]; /* NO_INDEX where an axis stays as it is. */
    int symbol_count;
    const char *names[MAX_SYMBOLS];
    struct point call, tried[MAX_PROBES]; /* The first is the capacity. */
    struct probing probing;
};

int64_t lengths_capacity(int64_t size)
{
    int64_t capacity = 4;
    while (capacity < size)
        capacity *= 2;
    return capacity > 64 && size <= capacity / 4 * 3 ? capacity / 4 * 3 : capacity;
}

/* Unnamed axes of one size are told apart only while there are symbols to spare. */
static int find_symbol(struct widening *w, const char *name, int64_t size)
{
    for (int s = 0; s < w->symbol_count; s++) {
        const bool is_named_so = name && w->names[s] && strcmp(name, w->names[s]) == 0;
        if (w->call.sizes[s] == size && (is_named_so || w->symbol_count == MAX_SYMBOLS))
            return s;
    }
    if (w->symbol_count == MAX_SYMBOLS)
        return NO_INDEX;
    w->names[w->symbol_count] = name;
    w->call.sizes[w->symbol_count] = size;
    return w->symbol_count++;
}

/* Lowering treats sizes of 0 and 1 in ways of their own, so such axes stay as they are. So do those
 * of an input whose values decide a shape. */
static void find_symbols(struct widening *w, const struct lowering_request *request,
                         const struct lowering *call)
{
    const struct signature *signature = &request->source->signature;
    for (size_t i = 0; i < signature->input_count; i++) {
        const struct port *port = &signature->inputs[i];
        w->arguments[i] = request->arguments[i];
        w->arguments[i].data = call->inputs[i].key;
        for (int axis = 0; axis < w->arguments[i].shape.rank; axis++) {
            const int64_t size = w->arguments[i].shape.dims[axis];
            const bool is_symbol = (port->any_rank || port->shape.dims[axis] < 0) && size > 1 &&
                                   axis != call->inputs[i].row_axis && !call->inputs[i].key;
            const char *name = port->any_rank ? NULL : port->axis_names[axis];
            w->symbols[i][axis] = (int8_t)(is_symbol ? find_symbol(w, name, size) : NO_INDEX);
        }
    }
}

static void move_to(struct widening *w, struct point point)
{
    for (size_t i = 0; i < w->request.source->signature.input_count; i++) {
        for (int axis = 0; axis < w->arguments[i].shape.rank; axis++) {
            if (w->symbols[i][axis] != NO_INDEX)
                w->arguments[i].shape.dims[axis] = point.sizes[w->symbols[i][axis]];
        }
    }
}

/* Is there now a probe at this point? */
static bool probe_at(struct widening *w, struct point point)
{
    for (int p = 0; p < w->probing.count; p++) {
        if (memcmp(&w->tried[p], &point, sizeof point) == 0)
            return true;
    }
    for (int s = 0; s < w->symbol_count; s++) {
        if (point.sizes[s] < 2)
            return false;
    }
    move_to(w, point);
    if (!probing_add(&w->probing, &w->request))
        return false;
    w->tried[w->probing.count - 1] = point;
    return true;
}

static void forget_probes(struct widening *w)
{
    probing_finish(&w->probing);
    lowering_free(&w->probing.probes[0]);
    w->probing.count = 0;
}

/* Keeps the capacity and the call as the first probes, if their graphs match. */
static bool try_capacity(struct widening *w, struct point capacity)
{
    forget_probes(w);
    return probe_at(w, capacity) && probe_at(w, w->call);
}

static struct point shifted(const struct widening *w, struct point point, int64_t distance)
{
    for (int s = 0; s < w->symbol_count; s++)
        point.sizes[s] += distance;
    return point;
}

static bool choose_capacity(struct widening *w)
{
    struct point low = w->call, high = w->call;
    int64_t gap = 0;
    for (int s = 0; s < w->symbol_count; s++) {
        high.sizes[s] = lengths_capacity(low.sizes[s]);
        gap = max_i64(gap, high.sizes[s] - low.sizes[s]);
    }
    /* Sizes may have to keep their distance, as those of a mask and of a cache of keys do. */
    if (try_capacity(w, high) || (w->symbol_count > 1 && try_capacity(w, shifted(w, low, gap))))
        return true;
    /* The model may have a limit, such as the length of a table of positions. */
    for (int i = 0; i < BISECTIONS; i++) {
        struct point middle = low;
        for (int s = 0; s < w->symbol_count; s++)
            middle.sizes[s] += (high.sizes[s] - low.sizes[s]) / 2;
        if (memcmp(&middle, &low, sizeof low) == 0)
            break;
        *(try_capacity(w, middle) ? &low : &high) = middle;
    }
    return try_capacity(w, low);
}

/* Halving the first size always leaves a remainder, halving the second always rounds up, and the
 * third is unlike both. */
static int64_t probe_size(int64_t capacity, int round)
{
    if (round == 2)
        return capacity * 7 / 10;
    return round == 0 ? capacity - 1 : capacity / 2 + 1;
}

enum company {
    ALONE,
    WITH_EQUALS, /* The symbols that have its size in the call move with it. */
    ALL_SHIFTED,
    ALL_SCALED,
    COMPANIES,
};

static struct point move_symbol(const struct widening *w, int symbol, int64_t size,
                                enum company company)
{
    struct point point = w->tried[0];
    const int64_t capacity = point.sizes[symbol];
    if (company == ALL_SHIFTED)
        return shifted(w, point, size - capacity);
    for (int s = 0; s < w->symbol_count; s++) {
        if (s == symbol || (company == WITH_EQUALS && w->call.sizes[s] == w->call.sizes[symbol]))
            point.sizes[s] = size;
        else if (company == ALL_SCALED)
            point.sizes[s] = point.sizes[s] * size / capacity;
    }
    return point;
}

/* Finds how freely a symbol can move, and probes it so. */
static void probe_symbol(struct widening *w, int symbol, int rounds)
{
    const int64_t capacity = w->tried[0].sizes[symbol];
    for (int company = ALONE; company < (w->symbol_count > 1 ? COMPANIES : 1); company++) {
        for (int64_t grain = 1; grain <= MAX_GRAIN && grain < capacity; grain *= 2) {
            bool moved = false;
            for (int round = 0; round < rounds && (moved || round < 2); round++) {
                const int64_t steps = ceil_div(capacity - probe_size(capacity, round), grain);
                moved |= probe_at(
                    w, move_symbol(w, symbol, capacity - steps * grain, (enum company)company));
            }
            if (moved)
                return;
        }
    }
}

static void mark_padded_inputs(const struct widening *w, struct lowering *lowering)
{
    /* Tests set this, so that padding that shows cannot pass for zeros. */
    const bool poisons = getenv("GPUD_POISON_PADDING") != NULL;
    for (size_t i = 0; i < w->request.source->signature.input_count; i++) {
        struct plan_port *port = &lowering->inputs[i];
        for (int axis = 0; axis < port->shape.rank; axis++) {
            const int symbol =
                w->symbols[i][axis] == NO_INDEX ? NO_INDEX : (uint8_t)w->symbols[i][axis];
            for (int p = 1; symbol != NO_INDEX && p < w->probing.count; p++)
                port->padded_axes |= (unsigned)(w->tried[p].sizes[symbol] != port->shape.dims[axis])
                                     << axis;
        }
        if (poisons)
            port->padding = dtype_is_float(port->dtype) ? 0xff
                            : port->dtype == GPUD_BOOL  ? 1
                                                        : 0x7f;
    }
}

static gpud_status widen(struct widening *w, gpud_error *err)
{
    struct probing *p = &w->probing;
    if (w->symbol_count == 0)
        return error_set(err, GPUD_UNSUPPORTED, "no size but the number of rows varies");
    const bool has_capacity = choose_capacity(w);
    for (int s = 0; has_capacity && s < w->symbol_count; s++)
        probe_symbol(w, s, (int)min_i64((MAX_PROBES - 2) / w->symbol_count, 3));
    if (p->count < 2)
        return error_set(err,
                         p->refusal.status == GPUD_NO_MEMORY ? GPUD_NO_MEMORY : GPUD_UNSUPPORTED,
                         "%s", p->refusal.status ? p->refusal.message : "its sizes are too small");
    mark_padded_inputs(w, &p->probes[0]);
    mask_lowering(&(struct masking){p->probes[0].builder, p->t, w->request.target->zeroes_padding},
                  &p->probes[0]);
    return builder_status(p->probes[0].builder, err);
}

gpud_status lengths_widen(const struct lowering_request *request, struct lowering *call,
                          gpud_error *err)
{
    const struct counts *counts = builder_counts(call->builder);
    if (counts->count > 0)
        return error_set(err, GPUD_UNSUPPORTED, "%s: the size of its result depends on data",
                         counts->origins[0]);
    struct widening *w = calloc(1, sizeof *w);
    if (!w)
        return error_no_memory(err);
    w->request = *request;
    w->request.arguments = w->arguments;
    find_symbols(w, request, call);
    gpud_status status = widen(w, err);
    probing_finish(&w->probing);
    lowering_free(call);
    *call = w->probing.probes[0];
    free(w);
    return status;
}
