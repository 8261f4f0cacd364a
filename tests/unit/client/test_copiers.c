#include <stdlib.h>
#include <string.h>

#include "lib/memory/copiers.h"
#include "tests/unit/unit.h"

#define PARTS 2
#define GUARD 0xa5
#define CALLERS 3

static struct copiers copiers;

struct checked_copy {
    struct copy_part parts[PARTS];
    uint32_t steps;
    bool is_wrong;
};

/* The daemon reads as much of each part as the steps promise. */
static void check_steps(void *context, uint32_t steps)
{
    struct checked_copy *copy = context;
    for (const struct copy_part *p = copy->parts; p < copy->parts + PARTS; p++) {
        const size_t start = p->bytes * copy->steps / STREAM_STEPS,
                     end = (p->bytes * steps + STREAM_STEPS - 1) / STREAM_STEPS;
        copy->is_wrong |= steps <= copy->steps ||
                          memcmp((char *)p->to + start, (char *)p->from + start, end - start) != 0;
    }
    copy->steps = steps;
}

static bool copies_exactly(const size_t bytes[PARTS], size_t skew, bool is_for_device)
{
    struct checked_copy copy = {0};
    unsigned char *memory[PARTS];
    for (size_t i = 0; i < PARTS; i++) {
        unsigned char *from = memory[i] = malloc(2 * bytes[i] + skew + 2);
        for (size_t j = 0; j < bytes[i]; j++)
            from[j] = (unsigned char)(j % 163);
        memset(from + bytes[i], GUARD, bytes[i] + skew + 2);
        copy.parts[i] = (struct copy_part){from + bytes[i] + skew + 1, from, bytes[i]};
    }
    copiers_run(&copiers,
                &(struct shared_copy){copy.parts, PARTS, check_steps, &copy, is_for_device}, 1);
    for (size_t i = 0; i < PARTS; i++) {
        const unsigned char *to = copy.parts[i].to;
        copy.is_wrong |= to[-1] != GUARD || to[bytes[i]] != GUARD;
        free(memory[i]);
    }
    return !copy.is_wrong && copy.steps == STREAM_STEPS;
}

/* Returns the name of a case that failed, or NULL. */
static void *copy_all_cases(void *unused)
{
    static const struct {
        const char *name;
        size_t bytes[PARTS], skew;
    } cases[] = {
        {"nothing", {0, 0}},
        {"less than a line", {1, 63}, 5},
        {"a few chunks", {100 * KIB, 64 * KIB + 1}, 0},
        {"large beside tiny", {3 * MIB + 7, 3}, 17},
        {"more than the most chunks", {33 * MIB + 1, MIB}, 63},
    };
    for (size_t i = 0; i < 2 * ARRAY_LEN(cases); i++) {
        if (!copies_exactly(cases[i / 2].bytes, cases[i / 2].skew, i % 2))
            return (void *)cases[i / 2].name;
    }
    return NULL;
}

static void no_step_is_reported_before_its_bytes_are_copied(void **state)
{
    pthread_t threads[CALLERS];
    copiers_init(&copiers);
    for (size_t i = 0; i < CALLERS; i++)
        assert_int_equal(pthread_create(&threads[i], NULL, copy_all_cases, NULL), 0);
    for (size_t i = 0; i < CALLERS; i++) {
        void *failed;
        pthread_join(threads[i], &failed);
        if (failed)
            fail_msg("%s", (const char *)failed);
    }
    copiers_stop(&copiers);
}

static void threads_help_only_where_they_gain_and_have_cores(void **state)
{
    static const struct {
        const char *name;
        size_t bytes;
        bool polls;
        int cores, callers, helpers;
    } cases[] = {
        {"not worth a wake", 512 * KIB, false, 16, 1, 0},
        {"worth it to threads that poll", 512 * KIB, true, 16, 1, 7},
        {"the daemon keeps a core", GIB, false, 8, 0, 6},
        {"two cores", GIB, false, 2, 1, 1},
        {"one core", GIB, false, 1, 1, 0},
        {"callers share the cores", GIB, true, 16, 5, 2},
        {"more callers than cores", GIB, true, 16, 128, 0},
        {"a large host", GIB, false, 256, 1, MAX_COPIERS},
    };
    for (size_t i = 0; i < ARRAY_LEN(cases); i++) {
        const int helpers =
            copiers_wanted(cases[i].bytes, cases[i].polls, cases[i].cores, cases[i].callers);
        if (helpers != cases[i].helpers)
            fail_msg("%s: %d helpers", cases[i].name, helpers);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(no_step_is_reported_before_its_bytes_are_copied),
        cmocka_unit_test(threads_help_only_where_they_gain_and_have_cores),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
