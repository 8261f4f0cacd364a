/* A wait that is not cut short lasts for PATIENCE_US, or as long as a host has to answer. */
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/socket.h>
#include <unistd.h>

#include "calls.h"
#include "common/clock.h"
#include "proto/address.h"

#define PROMPT_NS (4 * NS_PER_S)
#define MORE_THAN_A_SOCKET_HOLDS 2000000 /* Rows. */

static _Thread_local bool is_ours, is_stopping;
static atomic_int asks, strangers;

static int interrupted(void *context)
{
    asks++;
    strangers += !is_ours;
    return is_stopping;
}

static const gpud_connect_options interruptible = {
    sizeof interruptible, GPUD_CONNECT_NO_SHARED_MEMORY, PATIENCE_US, .interrupted = interrupted};

static void reconnect(const char *server)
{
    is_ours = true;
    is_stopping = false;
    gpud_close(client);
    assert_int_equal(gpud_connect(server, &interruptible, &client, NULL), GPUD_OK);
    assert_int_equal(gpud_model_open(client, "net", NULL, &net, NULL), GPUD_OK);
}

#define assert_prompt(statement)                            \
    do {                                                    \
        uint64_t began_ns = clock_now_ns();                 \
        statement;                                          \
        assert_true(clock_now_ns() - began_ns < PROMPT_NS); \
    } while (0)

static void *send_patiently(void *sum)
{
    is_ours = true;
    return sum_infer(sum, 0) == GPUD_OK ? NULL : sum;
}

static void a_send_to_a_full_socket_is_interrupted(void **state)
{
    reconnect(gpud.socket);
    struct sum large, patient;
    sum_init(&large, MORE_THAN_A_SOCKET_HOLDS, 1, NULL);
    sum_init(&patient, 1, 2, NULL);
    own_daemon_freeze(&gpud);
    is_stopping = true;
    assert_prompt(assert_int_equal(sum_infer(&large, 2 * PROMPT_NS / NS_PER_US), GPUD_TIMEOUT));

    /* So is the wait behind another thread's send, which itself goes on. */
    pthread_t thread;
    asks = 0;
    assert_int_equal(pthread_create(&thread, NULL, send_patiently, &patient), 0);
    while (asks == 0)
        usleep(1000);
    assert_prompt(assert_int_equal(sum_infer(&large, 0), GPUD_TIMEOUT));

    is_stopping = false;
    kill(gpud.pid, SIGCONT);
    void *failed;
    pthread_join(thread, &failed);
    assert_true(!failed && sum_is_right(&patient) && call_is_right(1, 3));
    sum_free(&large);
    sum_free(&patient);
}

static void collecting_is_interrupted(void **state)
{
    reconnect(gpud.socket);
    gpud_queue *queue;
    void *tag;
    assert_int_equal(gpud_queue_open(client, &queue, NULL), GPUD_OK);
    is_stopping = true;
    assert_prompt(
        assert_int_equal(gpud_collect(queue, 2 * PROMPT_NS / NS_PER_US, &tag, NULL), GPUD_OK));
    assert_null(tag);
}

static void connecting_to_a_full_backlog_is_interrupted(void **state)
{
    struct sockaddr_un address = {AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "%s/full.sock", gpud.folder);
    int listener = socket(AF_UNIX, SOCK_STREAM, 0), fillers[8], count = 0;
    assert_int_equal(bind(listener, (struct sockaddr *)&address, sizeof address), 0);
    assert_int_equal(listen(listener, 0), 0);
    do
        fillers[count] = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0);
    while (connect(fillers[count++], (struct sockaddr *)&address, sizeof address) == 0 &&
           count < (int)ARRAY_LEN(fillers));

    gpud_client *other;
    is_ours = is_stopping = true;
    assert_prompt(assert_int_equal(gpud_connect(address.sun_path, &interruptible, &other, NULL),
                                   GPUD_TIMEOUT));
    while (count > 0)
        close(fillers[--count]);
    close(listener);
    unlink(address.sun_path);
}

static void a_queues_thread_asks_no_caller_and_delays_no_close(void **state)
{
    struct own_daemon other = {0};
    char list[128];
    own_daemon_start(&other);
    snprintf(list, sizeof list, "%s,%s", gpud.socket, other.socket);

    /* The model is opened on the first daemon alone, and the unload connects to both. */
    own_daemon_freeze(&other);
    reconnect(list);
    kill(other.pid, SIGCONT);
    assert_int_equal(gpud_unload(client, "absent", 0, NULL), GPUD_NOT_FOUND);

    struct sum s;
    sum_init(&s, 1, 1, NULL);
    gpud_queue *queue;
    void *tag;
    assert_int_equal(gpud_queue_open(client, &queue, NULL), GPUD_OK);
    own_daemon_freeze(&other);
    own_daemon_freeze(&gpud);
    assert_int_equal(sum_submit(&s, queue, 2 * PROMPT_NS / NS_PER_US), GPUD_OK);
    own_daemon_end(&gpud, SIGKILL);
    assert_true(gpud_collect(queue, 300000, &tag, NULL) == GPUD_OK && !tag);
    assert_prompt(gpud_queue_close(queue));
    assert_int_equal(strangers, 0);

    sum_free(&s);
    own_daemon_end(&other, SIGTERM);
    own_daemon_remove(&other);
    own_daemon_start(&gpud);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        ON(socket, a_send_to_a_full_socket_is_interrupted),
        ON(socket, collecting_is_interrupted),
        ON(socket, connecting_to_a_full_backlog_is_interrupted),
        ON(socket, a_queues_thread_asks_no_caller_and_delays_no_close),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
