#include <fcntl.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "gpud.pb-c.h"
#include "proto/frame.h"
#include "tests/unit/unit.h"

struct pipe {
    int ends[2];
    struct frame_reader reader;
    struct frame frames[8];
    size_t count;
    gpud_error err;
};

static gpud_status keep(void *context, struct frame frame, gpud_error *err)
{
    struct pipe *p = context;
    assert_true(p->count < ARRAY_LEN(p->frames));
    p->frames[p->count++] = frame;
    return GPUD_OK;
}

static void open_pipe(struct pipe *p)
{
    *p = (struct pipe){0};
    assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM, 0, p->ends), 0);
}

static void close_pipe(struct pipe *p)
{
    for (size_t i = 0; i < p->count; i++)
        frame_free(&p->frames[i]);
    frame_reader_free(&p->reader);
    close(p->ends[0]);
    close(p->ends[1]);
}

static gpud_status read_all(struct pipe *p)
{
    gpud_status status = GPUD_OK;
    while (status == GPUD_OK && poll(&(struct pollfd){p->ends[0], POLLIN}, 1, 0) > 0)
        status = frame_receive(&p->reader, p->ends[0], keep, p, &p->err);
    return status;
}

static void write_with(struct pipe *p, const void *data, size_t bytes, size_t descriptor_count)
{
    union {
        struct cmsghdr header;
        char bytes[CMSG_SPACE(8 * sizeof(int))];
    } control = {.bytes = {0}};
    struct iovec part = {(void *)data, bytes};
    struct msghdr message = {.msg_iov = &part, .msg_iovlen = 1};
    if (descriptor_count > 0) {
        control.header.cmsg_len = CMSG_LEN(descriptor_count * sizeof(int));
        control.header.cmsg_level = SOL_SOCKET;
        control.header.cmsg_type = SCM_RIGHTS;
        for (size_t i = 0; i < descriptor_count; i++)
            memcpy(CMSG_DATA(&control.header) + i * sizeof(int), &p->ends[1], sizeof(int));
        message.msg_control = &control;
        message.msg_controllen = CMSG_SPACE(descriptor_count * sizeof(int));
    }
    assert_int_equal(sendmsg(p->ends[1], &message, 0), bytes);
}

static size_t put_frame(char *to, const char *message, const char *payload)
{
    struct frame_header header = {(uint32_t)strlen(message), 0, strlen(payload)};
    memcpy(to, &header, sizeof header);
    return (size_t)(stpcpy(stpcpy(to + sizeof header, message), payload) - to);
}

static void frames_survive_a_split_at_every_pair_of_bytes(void **state)
{
    static const char *const parts[][2] = {{"one", "payload"}, {"", ""}, {"", "p"}, {"last", ""}};
    char stream[128];
    size_t bytes = 0;
    for (size_t i = 0; i < ARRAY_LEN(parts); i++)
        bytes += put_frame(stream + bytes, parts[i][0], parts[i][1]);

    for (size_t first = 0; first <= bytes; first++) {
        for (size_t second = first; second <= bytes; second++) {
            const size_t cuts[] = {0, first, second, bytes};
            struct pipe p;
            open_pipe(&p);
            for (size_t i = 0; i < 3; i++) {
                write_with(&p, stream + cuts[i], cuts[i + 1] - cuts[i], 0);
                assert_int_equal(read_all(&p), GPUD_OK);
            }
            assert_int_equal(p.count, ARRAY_LEN(parts));
            for (size_t i = 0; i < p.count; i++) {
                assert_int_equal(p.frames[i].header.message_bytes, strlen(parts[i][0]));
                assert_memory_equal(p.frames[i].message, parts[i][0], strlen(parts[i][0]));
                assert_memory_equal(p.frames[i].payload, parts[i][1], strlen(parts[i][1]));
            }
            close_pipe(&p);
        }
    }
}

static size_t open_descriptors(void)
{
    size_t count = 0;
    for (int descriptor = 0; descriptor < 256; descriptor++)
        count += fcntl(descriptor, F_GETFD) >= 0;
    return count;
}

static void limits_are_exact_and_descriptors_never_leak(void **state)
{
    static const struct {
        const char *name;
        struct frame_header header;
        size_t descriptors;
        const char *error;
    } cases[] = {
        {"longest message", {MAX_MESSAGE_BYTES, 0, 0}},
        {"longer message", {MAX_MESSAGE_BYTES + 1, 0, 0}, 0, "over the limit of 256 KiB"},
        {"longest payload", {0, 0, MAX_PAYLOAD_BYTES}},
        {"longer payload", {0, 0, MAX_PAYLOAD_BYTES + 1}, 0, "over the limit of 1"},
        {"wrapping payload", {1, 0, UINT64_MAX}, 0, "over the limit"},
        {"one descriptor", {0, 1, 0}, 1},
        {"descriptor of an unfinished frame", {9, 1, 0}, 1},
        {"missing descriptor", {0, 1, 0}, 0, "names 1 descriptors, and 0 came"},
        {"unnamed descriptor", {0, 0, 0}, 1, "no frame named"},
        {"two named", {0, 2, 0}, 1, "names 2"},
        {"surplus", {0, 1, 0}, 2, "more descriptors"},
        {"truncated surplus", {0, 1, 0}, 8, "more descriptors"},
    };
    size_t before = open_descriptors();
    for (size_t i = 0; i < ARRAY_LEN(cases); i++) {
        struct pipe p;
        open_pipe(&p);
        write_with(&p, &cases[i].header, sizeof cases[i].header, cases[i].descriptors);
        gpud_status status = read_all(&p);
        if (cases[i].error ? status != GPUD_INVALID || !strstr(p.err.message, cases[i].error)
                           : status != GPUD_OK)
            fail_msg("%s: %s: %s", cases[i].name, status_name(status), p.err.message);
        close_pipe(&p);
        if (open_descriptors() != before)
            fail_msg("%s: a descriptor leaked", cases[i].name);
    }
}

static void a_descriptor_goes_to_its_own_frame(void **state)
{
    struct pipe p;
    open_pipe(&p);
    const uint32_t counts[] = {0, 1, 1, 0, 0, 1};
    for (size_t i = 0; i < ARRAY_LEN(counts); i++)
        write_with(&p, &(struct frame_header){0, counts[i]}, sizeof(struct frame_header),
                   counts[i]);
    assert_int_equal(read_all(&p), GPUD_OK);
    assert_int_equal(p.count, ARRAY_LEN(counts));
    for (size_t i = 0; i < p.count; i++)
        assert_int_equal(p.frames[i].descriptor >= 0, counts[i]);
    close_pipe(&p);
}

static void a_frame_larger_than_the_socket_goes_in_pieces(void **state)
{
    const size_t bytes = 3 * MIB;
    uint8_t *payload = malloc(bytes);
    assert_non_null(payload);
    for (size_t i = 0; i < bytes; i++)
        payload[i] = (uint8_t)(i % 251);
    Gpud__Request request = GPUD__REQUEST__INIT;
    request.id = 77;
    struct pipe p;
    open_pipe(&p);
    struct iovec parts[] = {{0}, {payload, 1000}, {NULL, 0}, {payload + 1000, bytes - 1000}, {0}};
    assert_int_equal(frame_pack(&request.base, bytes, true, &parts[0], NULL), GPUD_OK);
    void *head = parts[0].iov_base;

    struct frame_writer writer = {parts, ARRAY_LEN(parts), p.ends[1]};
    size_t sends = 0;
    for (; writer.part_count > 0; sends++) {
        assert_int_equal(frame_send(&writer, p.ends[1], NULL), GPUD_OK);
        assert_int_equal(read_all(&p), GPUD_OK);
    }
    assert_true(sends > 1);
    assert_int_equal(p.count, 1);
    assert_true(p.frames[0].descriptor >= 0);
    assert_memory_equal(p.frames[0].payload, payload, bytes);

    shutdown(p.ends[1], SHUT_WR);
    assert_int_equal(read_all(&p), GPUD_UNAVAILABLE);
    close_pipe(&p);
    free(head);
    free(payload);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(frames_survive_a_split_at_every_pair_of_bytes),
        cmocka_unit_test(limits_are_exact_and_descriptors_never_leak),
        cmocka_unit_test(a_descriptor_goes_to_its_own_frame),
        cmocka_unit_test(a_frame_larger_than_the_socket_goes_in_pieces),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
