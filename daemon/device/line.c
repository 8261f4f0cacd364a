#include "device/line.h"

void line_init(struct line *line, struct pool *pool, size_t quota_bytes)
{
    *line = (struct line){pool, quota_bytes, NEVER, .expiry_ns = NEVER};
    list_init(&line->claims);
}

static struct claim *claim_at(struct list *link)
{
    return CONTAINER_OF(link, struct claim, in_line);
}

static void end(struct claim *claim, const gpud_error *err)
{
    list_remove(&claim->in_line);
    claim->ended(claim, err);
}

static bool is_over_quota(const struct line *line, const struct claim *claim)
{
    return claim->bytes > line->quota_bytes - claim->account->held_bytes;
}

static void give_up(struct line *line, struct claim *claim, gpud_status status)
{
    const struct stats *stats = line->pool->stats;
    const char *when = status == GPUD_TIMEOUT ? "by the deadline" : "now";
    gpud_error err;
    if (is_over_quota(line, claim))
        error_format(&err, status,
                     "no room for a device tensor of %s %s: this client holds %s, and its limit "
                     "is %s",
                     bytes_label(claim->bytes).chars, when,
                     bytes_label(claim->account->held_bytes).chars,
                     bytes_label(line->quota_bytes).chars);
    else
        error_format(&err, status,
                     "no room for a device tensor of %s %s: tensors hold %s of %s, %s of it this "
                     "client's",
                     bytes_label(claim->bytes).chars, when, bytes_label(stats->tensor_bytes).chars,
                     bytes_label(stats->tensor_limit_bytes).chars,
                     bytes_label(claim->account->held_bytes).chars);
    end(claim, &err);
}

static void expire(struct line *line, uint64_t now_ns)
{
    line->expiry_ns = NEVER;
    LIST_EACH (link, &line->claims) {
        struct claim *claim = claim_at(link);
        if (claim->deadline_ns <= now_ns)
            give_up(line, claim, GPUD_TIMEOUT);
        else
            line->expiry_ns = min_size(line->expiry_ns, claim->deadline_ns);
    }
}

/* Does a claim that cannot be met still keep later ones behind it? */
static bool holds_place(struct line *line, const struct claim *claim, uint64_t freed_ns,
                        uint64_t now_ns)
{
    uint64_t until_ns = max_size(claim->joined_ns, freed_ns) + PATIENCE_NS;
    if (until_ns <= now_ns)
        return false;
    line->wake_ns = min_size(line->wake_ns, until_ns);
    return true;
}

/* Returns false if it must go on waiting. */
static bool meet(struct line *line, struct claim *claim, bool passing)
{
    gpud_error err;
    gpud_status status = pool_alloc_tensor(line->pool, claim->bytes, &claim->block, &err);
    if (status == GPUD_BUSY)
        return false;
    if (status == GPUD_OK) {
        claim->account->held_bytes += claim->bytes;
        line->pool->stats->tensor_bytes += claim->bytes;
        claim->passed_in_line = passing;
        claim->passed_in_account = claim->account->skipped_round == line->round;
    }
    end(claim, status == GPUD_OK ? NULL : &err);
    return true;
}

static void make_round(struct line *line, uint64_t now_ns)
{
    size_t misfit_bytes = SIZE_MAX; /* The smallest claim that has not fitted. */
    line->round++;
    line->wake_ns = line->expiry_ns;
    line->seen_frees = line->pool->frees;
    LIST_EACH (link, &line->claims) {
        struct claim *claim = claim_at(link);
        struct account *account = claim->account;
        if (account->stopped_round == line->round)
            continue;
        if (is_over_quota(line, claim)) {
            account->skipped_round = line->round;
            if (holds_place(line, claim, account->freed_ns, now_ns))
                account->stopped_round = line->round;
        } else if (claim->bytes >= misfit_bytes || !meet(line, claim, misfit_bytes < SIZE_MAX)) {
            misfit_bytes = min_size(misfit_bytes, claim->bytes);
            if (holds_place(line, claim, line->freed_ns, now_ns))
                return;
        }
    }
}

static gpud_status check(const struct line *line, const struct claim *claim, gpud_error *err)
{
    if (claim->bytes > line->quota_bytes)
        return error_set(err, GPUD_NO_MEMORY,
                         "a device tensor of %s can never fit in a client's limit of %s",
                         bytes_label(claim->bytes).chars, bytes_label(line->quota_bytes).chars);
    return pool_check_tensor(line->pool, claim->bytes, err);
}

void line_join(struct line *line, struct claim *claim, uint64_t now_ns)
{
    claim->block = NULL;
    claim->joined_ns = now_ns;
    gpud_error err;
    if (check(line, claim, &err) != GPUD_OK) {
        claim->ended(claim, &err);
        return;
    }
    if (claim->deadline_ns)
        line->expiry_ns = min_size(line->expiry_ns, claim->deadline_ns);
    list_append(&line->claims, &claim->in_line);
    make_round(line, now_ns);
    /* If it has ended, it may have been freed; so it is known by being last. */
    if (!list_is_empty(&line->claims) && claim_at(line->claims.previous)->deadline_ns == 0)
        give_up(line, claim, GPUD_BUSY);
}

void line_dismiss(struct line *line, struct claim *claim, const gpud_error *err)
{
    line->wake_ns = 0;
    end(claim, err);
}

void line_dismiss_all(struct line *line, const gpud_error *err)
{
    LIST_EACH (link, &line->claims)
        end(claim_at(link), err);
}

void line_return(struct line *line, struct claim *claim, uint64_t now_ns)
{
    /* What went past a claim and came back brings that claim no nearer. */
    if (!claim->passed_in_line)
        line->freed_ns = now_ns;
    if (!claim->passed_in_account)
        claim->account->freed_ns = now_ns;
    claim->account->held_bytes -= claim->bytes;
    line->pool->stats->tensor_bytes -= claim->bytes;
    pool_free(line->pool, claim->block);
    claim->block = NULL;
}

void line_serve(struct line *line, uint64_t now_ns)
{
    if (now_ns < line->wake_ns && line->seen_frees == line->pool->frees)
        return;
    if (now_ns >= line->expiry_ns)
        expire(line, now_ns);
    make_round(line, now_ns);
}
