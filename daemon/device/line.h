/* line.h: clients' claims on the pool, which wait their turn.
 *
 * Claims are met in the order of their arrival. One that is over its client's quota holds up only
 * that client's later claims. One that has waited PATIENCE_NS with nothing freed lets those that
 * fit go past, since they may be from the callers that hold what it waits for.
 *
 * Thread: device thread only. Time arrives as an argument, so tests never sleep.
 * Ownership: the caller owns every struct here.
 */
#pragma once

#include "base/clock.h"
#include "device/pool.h"

#define PATIENCE_NS (250 * NS_PER_MS)

/* What one client holds. A zeroed struct holds nothing. */
struct account {
    size_t held_bytes;

    /* The line's own. */
    uint64_t freed_ns;
    uint64_t skipped_round, stopped_round;
};

struct claim {
    struct account *account;
    size_t bytes;
    uint64_t deadline_ns; /* 0: it is GPUD_BUSY if it would have to wait. */

    /* Called once, when it leaves the line: with NULL if it has its block. It must not call the
     * line. */
    void (*ended)(struct claim *self, const gpud_error *err);
    struct pool_block *block;

    /* The line's own. */
    struct list in_line;
    uint64_t joined_ns;
    bool passed_in_line, passed_in_account;
};

struct line {
    struct pool *pool;
    size_t quota_bytes;
    uint64_t wake_ns; /* When line_serve() next has work, unless memory is freed first. */

    /* The line's own. */
    struct list claims;
    uint64_t freed_ns, expiry_ns;
    uint64_t round, seen_frees;
};

void line_init(struct line *line, struct pool *pool, size_t quota_bytes);

/* Set the first four fields. It may end at once. */
void line_join(struct line *line, struct claim *claim, uint64_t now_ns);

/* Ends a claim that waits, or all of them. */
void line_dismiss(struct line *line, struct claim *claim, const gpud_error *err);
void line_dismiss_all(struct line *line, const gpud_error *err);

/* Frees the block of a claim that was met. */
void line_return(struct line *line, struct claim *claim, uint64_t now_ns);

/* Ends the claims that are late or now fit. Cheap when nothing has changed. */
void line_serve(struct line *line, uint64_t now_ns);
