/* Not marked as threaded: ThreadSanitizer does not let a forked child start threads. */
#include <dirent.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

#include "calls.h"

static bool calls_are_right(float *buffer, int seed)
{
    for (int i = 0; i < 200; i++) {
        struct sum s;
        sum_init(&s, 1, seed + i, buffer);
        if (sum_infer(&s, 0) != GPUD_OK || !sum_is_right(&s) || !call_is_right(1 + i * 50, seed))
            return false;
    }
    return true;
}

static void children_go_on_with_what_they_inherited(void **state)
{
    void *buffer, *tag;
    gpud_queue *queue;
    assert_int_equal(gpud_buffer_alloc(client, 3 * ROW_BYTES, &buffer, NULL), GPUD_OK);
    assert_int_equal(gpud_queue_open(client, &queue, NULL), GPUD_OK);
    struct sum queued;
    sum_init(&queued, 1, 9, NULL);
    assert_int_equal(sum_submit(&queued, queue, 0), GPUD_OK);

    pid_t children[3];
    for (size_t i = 0; i < ARRAY_LEN(children); i++) {
        children[i] = fork();
        if (children[i] == 0) {
            bool right = calls_are_right(buffer, 1000 * (int)(i + 1)) &&
                         gpud_collect(queue, 0, &tag, NULL) == GPUD_INVALID;
            gpud_close(client);
            _exit(!right);
        }
    }
    assert_true(calls_are_right(buffer, 0));
    for (size_t i = 0; i < ARRAY_LEN(children); i++) {
        int status;
        assert_int_equal(waitpid(children[i], &status, 0), children[i]);
        assert_int_equal(status, 0);
    }
    assert_true(gpud_collect(queue, PATIENCE_US, &tag, NULL) == GPUD_OK && tag == &queued);
    assert_true(sum_is_right(&queued) && calls_are_right(buffer, 7));
    sum_free(&queued);
}

static int count_daemon_descriptors(void)
{
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/fd", (int)gpud.pid);
    int count = 0;
    DIR *listing = opendir(path);
    while (listing && readdir(listing))
        count++;
    assert_true(listing && closedir(listing) == 0);
    return count;
}

/* Keeps calls of all sizes waiting, running and being answered. */
static void work_until_killed(int busy)
{
    static struct sum sums[24];
    void *buffer, *tag;
    gpud_queue *queue;
    if (gpud_buffer_alloc(client, MIB, &buffer, NULL) != GPUD_OK ||
        gpud_queue_open(client, &queue, NULL) != GPUD_OK)
        _exit(1);
    for (int i = 0; i < (int)ARRAY_LEN(sums); i++) {
        sum_init(&sums[i], i % 4 ? 1 : 20000, i, i ? NULL : buffer);
        sum_submit(&sums[i], queue, 0);
    }
    if (write(busy, "", 1) != 1)
        _exit(1);
    while (gpud_collect(queue, PATIENCE_US, &tag, NULL) == GPUD_OK && tag)
        sum_submit(tag, queue, 0);
    _exit(1);
}

static void a_killed_client_leaves_nothing_behind(void **state)
{
    assert_true(call_is_right(1, 0));
    long pinned_bytes = status_number("pinned_bytes");
    int descriptors = count_daemon_descriptors();
    for (int round = 0; round < 10; round++) {
        int busy[2], status;
        assert_int_equal(pipe(busy), 0);
        pid_t child = fork();
        if (child == 0)
            work_until_killed(busy[1]);
        assert_true(child > 0);
        close(busy[1]);
        assert_int_equal(read(busy[0], &status, 1), 1);
        close(busy[0]);
        for (int i = 0; i < round; i++)
            assert_true(call_is_right(1, i));
        kill(child, SIGKILL);
        assert_true(waitpid(child, &status, 0) == child && WIFSIGNALED(status));
    }
    while (status_number("connections") != 1 || status_number("pinned_bytes") != pinned_bytes ||
           count_daemon_descriptors() > descriptors)
        sched_yield();
    assert_true(call_is_right(1, 0));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        ON_EVERY_TRANSPORT(children_go_on_with_what_they_inherited),
        ON_EVERY_TRANSPORT(a_killed_client_leaves_nothing_behind),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
