#include "compiler/lengths/joint_edges.h"

#include "compiler/lengths/edges.h"
#include "compiler/lengths/formulas.h"

#define MAX_DRAWN_POINTS 256

/* Sizes are drawn from a range that starts small, and grows by 1 after so many points. */
#define LEAST_SPREAD 3
#define POINTS_PER_SPREAD 16

/* The points after these are drawn. */
enum {
    POINT_OUTSIDE_LOOPS, /* 0 for each count that may be empty, and is in no loop. */
    POINT_OF_LEAST_SIZES,
    FIRST_DRAWN_POINT
};

/* By how much a count exceeds its least size at a point, or SIZE_AT_BOUND. One point in four steps
 * through the sums of neighbouring counts. In another, some counts are large, since a size may
 * depart only then. */
static int64_t choose_excess(int point, size_t count)
{
    if (point < FIRST_DRAWN_POINT)
        return 0;
    if (point % 4 == 0)
        return (point / 4 + (int)count % 2) / 2;
    struct digest draw = {0};
    digest_add_word(&draw, (uint64_t)point * MAX_COUNTS + count);
    if (point % 4 == 1 && draw.low % 3 == 0)
        return SIZE_AT_BOUND;
    return (int64_t)(draw.high % (LEAST_SPREAD + (uint64_t)point / POINTS_PER_SPREAD));
}

static void choose_point(const struct probing *p, int point, int64_t *sizes)
{
    const struct counts *counts = builder_counts(p->probes[0].builder);
    for (size_t k = 0; k < counts->count; k++) {
        const uint32_t wrong_at = p->masking->formulas->wrong_at[k];
        const int64_t excess = choose_excess(point, k);
        int64_t size = __builtin_ctzll(~(uint64_t)wrong_at) + max_i64(excess, 0);
        while (size < MAX_EDGE_SIZES && wrong_at >> size & 1)
            size++;
        const bool is_left_out = point == POINT_OUTSIDE_LOOPS && (size > 0 || counts->turns[k]);
        sizes[k] = is_left_out || excess == SIZE_AT_BOUND || size > counts->sizes[k] ? SIZE_AT_BOUND
                                                                                     : size;
    }
}

/* Moves the point away from where calls fail already. Returns whether a count is still small. */
static bool obey_limits(const struct formulas *known, int64_t *sizes)
{
    for (const struct joint_limit *l = known->limits; l < known->limits + known->limit_count; l++) {
        int64_t sum = 0;
        for (int k = 0; k < known->count; k++) {
            if (l->counts >> k & 1)
                sum += sizes[k] == SIZE_AT_BOUND ? l->least_sum : sizes[k];
        }
        for (int k = 0; sum < l->least_sum && k < known->count; k++)
            sizes[k] = l->counts >> k & 1 ? SIZE_AT_BOUND : sizes[k];
    }
    bool has_small = false;
    for (int k = 0; k < known->count; k++)
        has_small |= sizes[k] != SIZE_AT_BOUND;
    return has_small;
}

static int64_t least_probed_sum(const struct probing *p, uint64_t counts)
{
    int64_t least = INT64_MAX;
    for (int i = 0; i < p->count; i++) {
        int64_t sum = 0;
        for (int k = 0; k < MAX_COUNTS; k++)
            sum += counts >> k & 1 ? builder_counts(p->probes[i].builder)->sizes[k] : 0;
        least = min_i64(least, sum);
    }
    return least;
}

/* The counts may weigh differently in a size. So each in turn makes up the limit's sum, which rises
 * until the point is right. `sizes` has a wrong point, whose small counts add up to `sum`. */
static void raise_limit(struct lowering_request request, const struct probing *p, int64_t *sizes,
                        int64_t sum, struct joint_limit *limit)
{
    struct deferrals ignored = {0};
    request.given_sizes = sizes;
    for (int k = 0; k < p->masking->formulas->count; k++) {
        const int64_t own = sizes[k], bound = builder_counts(p->probes[0].builder)->sizes[k];
        for (; limit->counts >> k & 1; limit->least_sum++) {
            sizes[k] = own + limit->least_sum - sum;
            if (sizes[k] >= min_i64(bound, MAX_EDGE_SIZES) ||
                edges_is_right(request, p, true, &ignored))
                break;
        }
        sizes[k] = own;
    }
}

/* The limit for a wrong point. It has only the counts without which the point would be right. */
static struct joint_limit find_limit(struct lowering_request request, const struct probing *p,
                                     bool may_fail, const int64_t *wrong)
{
    const int count = p->masking->formulas->count;
    struct joint_limit limit = {0};
    struct deferrals ignored = {0};
    int64_t sizes[MAX_COUNTS] = {0}, sum = 0;
    for (int k = 0; k < count; k++)
        sizes[k] = wrong[k];
    request.given_sizes = sizes;
    for (int k = 0; k < count; k++) {
        sizes[k] = SIZE_AT_BOUND;
        if (wrong[k] == SIZE_AT_BOUND || !edges_is_right(request, p, may_fail, &ignored))
            continue;
        sizes[k] = wrong[k];
        limit.counts |= UINT64_C(1) << k;
        sum += wrong[k];
    }
    limit.least_sum = max_i64(sum + 1, least_probed_sum(p, limit.counts));
    raise_limit(request, p, sizes, sum, &limit);
    return limit;
}

static bool add_limit(struct formulas *known, struct joint_limit limit)
{
    int at = 0;
    while (at < known->limit_count && known->limits[at].counts != limit.counts)
        at++;
    if (at == MAX_JOINT_LIMITS)
        return false;
    known->limit_count += at == known->limit_count;
    known->limits[at] = limit;
    return true;
}

/* Is there a probe in which none of these counts is larger than at the point? */
static bool is_beyond_a_probe(const struct probing *p, uint64_t counts, const int64_t *sizes)
{
    for (int i = 0; i < p->count; i++) {
        bool is_beyond = true;
        for (int k = 0; k < MAX_COUNTS; k++)
            is_beyond &=
                !(counts >> k & 1) || builder_counts(p->probes[i].builder)->sizes[k] <= sizes[k];
        if (is_beyond)
            return true;
    }
    return false;
}

static void add_missed(struct missed_points *missed, uint64_t counts, const int64_t *sizes)
{
    if (missed->count == MAX_MISSED_POINTS)
        return;
    for (int k = 0; k < MAX_COUNTS; k++)
        missed->sizes[missed->count][k] = counts >> k & 1 ? sizes[k] : SIZE_AT_BOUND;
    missed->count++;
}

/* With few counts, most draws repeat an earlier one. */
static bool is_repeat(const struct digest *tried, int point)
{
    bool found = false;
    for (int i = 0; i < point; i++)
        found |= digest_equal(tried[i], tried[point]);
    return found;
}

bool joint_edges_check(struct lowering_request request, const struct probing *p,
                       struct deferrals *suspects, struct missed_points *missed)
{
    struct formulas *known = p->masking->formulas;
    const int64_t points = FIRST_DRAWN_POINT + min_i64(edges_affordable(p), MAX_DRAWN_POINTS);
    int64_t sizes[MAX_COUNTS] = {0};
    struct digest tried[FIRST_DRAWN_POINT + MAX_DRAWN_POINTS] = {0};
    request.given_sizes = sizes;
    for (int point = 0; point < points; point++) {
        /* Few of the other points could come about, so the model need not accept them. */
        const bool may_fail = point != POINT_OUTSIDE_LOOPS;
        choose_point(p, point, sizes);
        digest_add(&tried[point], sizes, (size_t)known->count * sizeof *sizes);
        if (is_repeat(tried, point))
            continue;
        while (obey_limits(known, sizes) && !edges_is_right(request, p, may_fail, suspects)) {
            const struct joint_limit limit = find_limit(request, p, may_fail, sizes);
            if (is_beyond_a_probe(p, limit.counts, sizes)) {
                add_missed(missed, limit.counts, sizes);
                return false;
            }
            if (!add_limit(known, limit))
                return false;
        }
    }
    return true;
}
