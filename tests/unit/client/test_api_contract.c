/* What the public header promises for good: its layouts, how options grow, and NULL. */

/* Padding could hold anything, so it could never become a field. */
#pragma GCC diagnostic push
#pragma GCC diagnostic error "-Wpadded"
#include "gpud/gpud.h"
#pragma GCC diagnostic pop

#include <string.h>

#include "calls.h"

_Static_assert(sizeof(gpud_error) == 1024 && sizeof(gpud_tensor) == 112,
               "callers allocate these, and they carry no size");

static void options_from_other_releases_are_read_by_their_size(void **state)
{
    static const struct {
        const char *name;
        struct {
            gpud_model_options known;
            uint64_t later;
        } options;
        gpud_status status;
    } cases[] = {
        {"this release's", {{16, .version = 1}, 1}, GPUD_OK},
        {"a field is read", {{16, .version = 2}}, GPUD_NOT_FOUND},
        {"a later release's", {{24, .version = 1}}, GPUD_OK},
        {"a later field is set", {{24}, 1}, GPUD_UNSUPPORTED},
        {"an unknown flag", {{16, .flags = 1}}, GPUD_INVALID},
        {"no size", {{0, .version = 1}}, GPUD_INVALID},
        {"a pointer's size", {{8, .version = 2}}, GPUD_INVALID},
    };
    for (size_t i = 0; i < ARRAY_LEN(cases); i++) {
        gpud_model *model;
        gpud_status status = gpud_model_open(client, "net", &cases[i].options.known, &model, NULL);
        if (status != cases[i].status || (model != NULL) != (status == GPUD_OK))
            fail_msg("%s: %s", cases[i].name, gpud_status_name(status));
    }

    struct sum s;
    sum_init(&s, 1, 1, NULL);
    gpud_call_options options = {sizeof options, .reserved = 1};
    assert_int_equal(gpud_infer(net, s.inputs, 2, &s.output, 1, &options, NULL), GPUD_UNSUPPORTED);
    sum_free(&s);
}

static void null_is_refused(void **state)
{
    gpud_queue *queue;
    gpud_model *model;
    gpud_device_tensor held;
    char *json;
    assert_int_equal(gpud_queue_open(client, &queue, NULL), GPUD_OK);
    assert_int_equal(gpud_device_alloc(client, 1, NULL, &held, NULL), GPUD_OK);
    struct sum s;
    sum_init(&s, 1, 1, NULL);
    const gpud_status statuses[] = {
        gpud_connect(gpud.socket, NULL, NULL, NULL),
        gpud_report(client, NULL, &json, NULL),
        gpud_report(client, "status", NULL, NULL),
        gpud_model_open(client, NULL, NULL, &model, NULL),
        gpud_model_open(client, "net", NULL, NULL, NULL),
        gpud_load(NULL, "net", "", 0, NULL, NULL, NULL),
        gpud_load(client, NULL, "", 0, NULL, NULL, NULL),
        gpud_load(client, "net", NULL, 1, NULL, NULL, NULL),
        gpud_load_file(client, "net", NULL, NULL, NULL, NULL),
        gpud_push_weights(client, "net", NULL, 1, NULL, NULL, NULL),
        gpud_unload(NULL, "net", 0, NULL),
        gpud_unload(client, NULL, 0, NULL),
        gpud_infer(NULL, s.inputs, 2, &s.output, 1, NULL, NULL),
        gpud_infer(net, NULL, 2, &s.output, 1, NULL, NULL),
        gpud_infer(net, s.inputs, 2, NULL, 1, NULL, NULL),
        gpud_queue_open(client, NULL, NULL),
        gpud_submit(NULL, net, s.inputs, 2, &s.output, 1, NULL, &s, NULL),
        gpud_submit(queue, NULL, s.inputs, 2, &s.output, 1, NULL, &s, NULL),
        gpud_submit(queue, net, NULL, 2, &s.output, 1, NULL, &s, NULL),
        gpud_submit(queue, net, s.inputs, 2, &s.output, 1, NULL, NULL, NULL),
        gpud_collect(queue, 0, NULL, NULL),
        gpud_cancel(NULL, &s, NULL),
        gpud_cancel(queue, NULL, NULL),
        gpud_buffer_alloc(client, 1, NULL, NULL),
        gpud_buffer_free(NULL, &s, NULL),
        gpud_device_alloc(client, 1, NULL, NULL, NULL),
        gpud_device_free(NULL, held, NULL),
        gpud_device_upload(NULL, held, 0, &s, 1, NULL, NULL),
        gpud_device_upload(client, 0, 0, &s, 1, NULL, NULL),
        gpud_device_download(client, held, 0, NULL, 1, NULL, NULL),
    };
    for (size_t i = 0; i < ARRAY_LEN(statuses); i++) {
        if (statuses[i] != GPUD_INVALID)
            fail_msg("call %zu: %s", i, gpud_status_name(statuses[i]));
    }
    sum_free(&s);
    assert_true(call_is_right(1, 1));
}

static void what_a_failure_gives_can_be_freed(void **state)
{
    struct {
        char *json;
        gpud_model *model;
        gpud_queue *queue;
        void *tag, *buffer;
        gpud_device_tensor held;
    } got;
    memset(&got, 0xff, sizeof got);
    assert_true(gpud_report(NULL, "status", &got.json, NULL) == GPUD_INVALID && !got.json);
    assert_true(gpud_model_open(NULL, "net", NULL, &got.model, NULL) == GPUD_INVALID && !got.model);
    assert_true(gpud_queue_open(NULL, &got.queue, NULL) == GPUD_INVALID && !got.queue);
    assert_true(gpud_collect(NULL, 0, &got.tag, NULL) == GPUD_INVALID && !got.tag);
    assert_true(gpud_buffer_alloc(NULL, 1, &got.buffer, NULL) == GPUD_INVALID && !got.buffer);
    assert_true(gpud_device_alloc(NULL, 1, NULL, &got.held, NULL) == GPUD_INVALID && !got.held);

    assert_true(!gpud_model_input_count(got.model) && !gpud_model_output(got.model, 0));
    assert_int_equal(gpud_queue_fd(got.queue), -1);
    assert_int_equal(gpud_buffer_free(NULL, got.buffer, NULL), GPUD_OK);
    assert_int_equal(gpud_device_free(NULL, got.held, NULL), GPUD_OK);
    gpud_free(got.json);
    gpud_model_close(got.model);
    gpud_queue_close(got.queue);
    gpud_close(NULL);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        ON(lanes, options_from_other_releases_are_read_by_their_size),
        ON(lanes, null_is_refused),
        ON(lanes, what_a_failure_gives_can_be_freed),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
