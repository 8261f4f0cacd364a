#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>

#include "calls.h"

/* The sizes fit in a slot, in the slot's own scratch region, in a borrowed one, and in several
 * batches. */
static const int64_t row_counts[] = {1, 0, 7, 80, 81, 1000, 3000, 9000, 40000, 2};

static void calls_of_every_size_are_right(void **state)
{
    for (size_t i = 0; i < ARRAY_LEN(row_counts); i++)
        assert_true(call_is_right(row_counts[i], (int)i));
    assert_int_equal(status_number("requests"), ARRAY_LEN(row_counts));
}

static void tensors_go_by_name_and_outputs_may_be_allocated(void **state)
{
    assert_string_equal(gpud_model_output(net, 1)->name, "negated");
    assert_true(gpud_model_input(net, 1)->shape[0] == -1 && !gpud_model_input(net, 2));
    for (size_t i = 0; i < ARRAY_LEN(row_counts); i++) {
        struct sum s;
        sum_init(&s, row_counts[i], 5, NULL);
        gpud_tensor inputs[] = {s.inputs[1], s.inputs[0]}, outputs[] = {{"negated"}, {"sum"}};
        inputs[0].name = "b";
        inputs[1].name = "a";
        uint64_t version = 0;
        gpud_call_options options = {sizeof options, .version = &version};
        assert_int_equal(gpud_infer(net, inputs, 2, outputs, 2, &options, NULL), GPUD_OK);
        s.output = outputs[1];
        assert_true(sum_is_right(&s) && version == 1);
        assert_int_equal(outputs[0].bytes, inputs[0].bytes);
        assert_true(row_counts[i] == 0 || ((float *)outputs[0].data)[3] == -3);
        gpud_free(outputs[0].data);
        gpud_free(outputs[1].data);
        sum_free(&s);
    }
}

static void a_wrong_call_is_told_what_was_expected_and_what_came(void **state)
{
    static float data[64];
    static const struct {
        gpud_tensor b, output;
        const char *error;
    } cases[] = {
        {{"c", GPUD_FLOAT32, 2, {1, 4}, data, 16}, {0}, "input ('a', 'b'), got 'c'"},
        {{"a", GPUD_FLOAT32, 2, {1, 4}, data, 16}, {0}, "input 'a' is given twice"},
        {{"b", GPUD_FLOAT64, 2, {1, 4}, data, 32}, {0}, "float32 [n, 4], got float64 [1, 4]"},
        {{"b", GPUD_FLOAT32, 2, {1, 5}, data, 20}, {0}, "float32 [n, 4], got float32 [1, 5]"},
        {{"b", GPUD_FLOAT32, 2, {1, 4}, data, 12}, {0}, "16 bytes for float32 [1, 4], got 12"},
        {{"b", GPUD_FLOAT32, 2, {1, 4}, data, 32}, {0}, "16 bytes for float32 [1, 4], got 32"},
        {{"b", GPUD_FLOAT32, 2, {1, 4}, NULL, 16}, {0}, "16 bytes of data, got NULL"},
        {{"b", GPUD_NO_DTYPE, 2, {1, 4}, data, 16}, {0}, "input 'b': expected a type"},
        {{"b", GPUD_FLOAT32, -1, {1, 4}, data, 16}, {0}, "rank from 0 to 8, got -1"},
        {{"b", GPUD_FLOAT32, 2, {-1, 4}, data, 16}, {0}, "negative size -1"},
        {{"b", GPUD_FLOAT32, 2, {1, 4}, data, 16, 1}, {0}, "both on the host and on the device"},
        {{"b", GPUD_FLOAT32, 2, {1, 4}, data, 16}, {"total"}, "('sum', 'negated'), got 'total'"},
        {{"b", GPUD_FLOAT32, 2, {1, 4}, data, 16},
         {.data = data, .bytes = 15},
         "model 'net': output 'sum': float32 [1, 4] needs 16 bytes, got 15"},
    };
    gpud_tensor inputs[2] = {{"a", GPUD_FLOAT32, 2, {1, 4}, data, 16}}, outputs[3] = {0};
    gpud_error err;
    for (size_t i = 0; i < ARRAY_LEN(cases); i++) {
        inputs[1] = cases[i].b;
        gpud_tensor output = cases[i].output;
        if (gpud_infer(net, inputs, 2, &output, 1, NULL, &err) != GPUD_INVALID ||
            !strstr(err.message, cases[i].error) || output.data != cases[i].output.data)
            fail_msg("expected \"%s\", got \"%s\"", cases[i].error, err.message);
        assert_int_equal(gpud_infer(net, inputs, 2, &output, 1, NULL, NULL), GPUD_INVALID);
    }
    assert_int_equal(gpud_infer(net, inputs, 1, outputs, 1, NULL, &err), GPUD_INVALID);
    assert_string_equal(err.message, "model 'net': expected 2 inputs ('a', 'b'), got 1");
    assert_int_equal(gpud_infer(net, inputs, 2, outputs, 3, NULL, &err), GPUD_INVALID);
    assert_int_equal(gpud_infer(NULL, inputs, 2, outputs, 1, NULL, &err), GPUD_INVALID);
    assert_true(call_is_right(1, 1));
}

static void *call_often(void *argument)
{
    size_t thread = (size_t)argument, wrong = 0;
    for (size_t i = 0; i < 40; i++)
        wrong += !call_is_right(i % 8 ? 1 : row_counts[(thread + i) % 8], (int)(thread * 100 + i));
    return (void *)wrong;
}

static void many_threads_share_one_client(void **state)
{
    pthread_t threads[150];
    for (size_t i = 0; i < ARRAY_LEN(threads); i++)
        assert_int_equal(pthread_create(&threads[i], NULL, call_often, (void *)i), 0);
    size_t wrong = 0;
    for (size_t i = 0; i < ARRAY_LEN(threads); i++) {
        void *count;
        pthread_join(threads[i], &count);
        wrong += (size_t)count;
    }
    assert_int_equal(wrong, 0);
}

static bool is_readable(const gpud_queue *queue, int wait_ms)
{
    return poll(&(struct pollfd){gpud_queue_fd(queue), POLLIN}, 1, wait_ms) == 1;
}

static void each_submitted_call_is_collected_once(void **state)
{
    static struct sum sums[200];
    gpud_queue *queue;
    void *tag = &tag;
    assert_int_equal(gpud_queue_open(client, &queue, NULL), GPUD_OK);
    assert_true(gpud_collect(queue, 1000, &tag, NULL) == GPUD_OK && !tag);
    for (size_t i = 0; i < ARRAY_LEN(sums); i++) {
        sum_init(&sums[i], i % 10 ? 1 : row_counts[i / 10 % 8], (int)i, NULL);
        sums[i].output = (gpud_tensor){0};
        assert_int_equal(sum_submit(&sums[i], queue, 0), GPUD_OK);
    }
    for (size_t left = ARRAY_LEN(sums); left > 0; left -= tag != NULL) {
        assert_true(is_readable(queue, -1));
        assert_int_equal(gpud_collect(queue, 0, &tag, NULL), GPUD_OK);
        struct sum *s = tag;
        if (!s)
            continue;
        assert_true(s->memory && sum_is_right(s));
        gpud_free(s->output.data);
        sum_free(s);
        s->memory = NULL;
    }
    assert_false(is_readable(queue, 0));
    gpud_queue_close(queue);
}

static void *use_buffers(void *argument)
{
    size_t wrong = 0;
    for (size_t i = 0; i < ARRAY_LEN(row_counts); i++) {
        void *buffer;
        size_t bytes = 3 * (size_t)row_counts[i] * ROW_BYTES + ROW_BYTES;
        if (gpud_buffer_alloc(client, bytes, &buffer, NULL) != GPUD_OK)
            return (void *)1;
        wrong += (uintptr_t)buffer % 4096 != 0 || ((char *)buffer)[bytes - 1] != 0;
        for (int skipped = 0; skipped < 2; skipped++) {
            struct sum s;
            sum_init(&s, row_counts[i], skipped, (float *)buffer + skipped);
            wrong += sum_infer(&s, 0) != GPUD_OK || !sum_is_right(&s);
        }
        wrong += gpud_buffer_free(client, buffer, NULL) != GPUD_OK;
    }
    return (void *)wrong;
}

static void buffers_come_and_go_while_other_threads_call(void **state)
{
    assert_true(call_is_right(1, 0) && call_is_right(0, 0));
    long pinned_bytes = status_number("pinned_bytes");
    pthread_t threads[6];
    for (size_t i = 0; i < ARRAY_LEN(threads); i++)
        assert_int_equal(pthread_create(&threads[i], NULL, use_buffers, NULL), 0);
    for (size_t i = 0; i < ARRAY_LEN(threads); i++) {
        void *wrong;
        pthread_join(threads[i], &wrong);
        assert_null(wrong);
    }
    /* A copy would have left its scratch region pinned. */
    while (status_number("pinned_bytes") != pinned_bytes)
        sched_yield();
}

static void a_buffer_is_not_overrun_nor_freed_twice(void **state)
{
    void *buffer;
    assert_int_equal(gpud_buffer_alloc(client, SIZE_MAX, &buffer, NULL), GPUD_NO_MEMORY);
    assert_int_equal(gpud_buffer_alloc(client, 3 * ROW_BYTES, &buffer, NULL), GPUD_OK);
    struct sum s;
    sum_init(&s, 1, 1, buffer);
    s.output.bytes++;
    assert_int_equal(sum_infer(&s, 0), GPUD_INVALID);
    assert_non_null(strstr(s.err.message, "17 bytes at offset 32 do not fit in a buffer of 48"));
    assert_int_equal(gpud_buffer_free(client, (char *)buffer + 1, NULL), GPUD_INVALID);
    assert_int_equal(gpud_buffer_free(client, buffer, NULL), GPUD_OK);
    assert_int_equal(gpud_buffer_free(client, buffer, NULL), GPUD_INVALID);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        ON_EVERY_TRANSPORT(calls_of_every_size_are_right),
        ON_EVERY_TRANSPORT(tensors_go_by_name_and_outputs_may_be_allocated),
        ON_EVERY_TRANSPORT(a_wrong_call_is_told_what_was_expected_and_what_came),
        ON_EVERY_TRANSPORT(many_threads_share_one_client),
        ON_EVERY_TRANSPORT(each_submitted_call_is_collected_once),
        ON_EVERY_TRANSPORT(buffers_come_and_go_while_other_threads_call),
        ON(lanes, a_buffer_is_not_overrun_nor_freed_twice),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
