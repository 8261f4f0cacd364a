#include "../unit.h"

#include <arpa/inet.h>
#include <semaphore.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "server/http/http.h"

#define GET(path) "GET " path " HTTP/1.1\r\nHost: h\r\nConnection: close\r\n\r\n"

/* A server on loopback, whose device answers once for each post of `permit`. */
struct fixture {
    struct backend backend;
    sem_t permit;
    atomic_int readings_begun;
    struct stats stats;
    struct sockaddr_in address;
    uv_loop_t loop;
    uv_timer_t tick; /* Keeps the loop from sleeping, since it does not watch the test's side. */
    struct inbox inbox;
    struct access_rules access;
    struct server server;
    struct service service;
    struct task stopped;
    char reply[16384];
};

static void read_device(struct backend *self, struct device_readings *readings)
{
    struct fixture *f = CONTAINER_OF(self, struct fixture, backend);
    f->readings_begun++;
    while (sem_wait(&f->permit) != 0)
        continue;
    *readings = (struct device_readings){.power_watts = 70};
}

static void on_tick(uv_timer_t *timer)
{
}

static int start(void **state)
{
    static const struct backend_ops ops = {.read_device = read_device};
    struct fixture *f = *state = calloc(1, sizeof *f);
    if (!f)
        return -1;
    f->backend.ops = &ops;
    f->address = (struct sockaddr_in){AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    socklen_t bytes = sizeof f->address;
    int listener = socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0);
    if (sem_init(&f->permit, 0, 0) || uv_loop_init(&f->loop) ||
        inbox_open(&f->inbox, &f->loop, NULL))
        return -1;
    f->server = (struct server){.inbox = &f->inbox, .stats = &f->stats, .access = &f->access};
    service_init(&f->service, &f->server, MIB);
    return uv_timer_init(&f->loop, &f->tick) || uv_timer_start(&f->tick, on_tick, 1, 1) ||
           bind(listener, (struct sockaddr *)&f->address, bytes) || listen(listener, 16) ||
           getsockname(listener, (struct sockaddr *)&f->address, &bytes) ||
           http_open(&f->service, listener, &f->backend, NULL);
}

static void on_stopped(struct task *task)
{
    uv_close((uv_handle_t *)&CONTAINER_OF(task, struct fixture, stopped)->inbox.async, NULL);
}

static void stop_at_once(struct fixture *f)
{
    f->stopped.run = on_stopped;
    if (!f->service.stopping)
        service_stop(&f->service, 0, &f->stopped);
}

static int stop(void **state)
{
    struct fixture *f = *state;
    stop_at_once(f);
    sem_post(&f->permit);
    uv_close((uv_handle_t *)&f->tick, NULL);
    int failed = uv_run(&f->loop, UV_RUN_DEFAULT) || uv_loop_close(&f->loop);
    free(f);
    return failed;
}

static int send_request(struct fixture *f, const char *request)
{
    int link = socket(AF_INET, SOCK_STREAM, 0);
    assert_int_equal(connect(link, (struct sockaddr *)&f->address, sizeof f->address), 0);
    assert_int_equal(send(link, request, strlen(request), 0), strlen(request));
    return link;
}

/* Runs the loop until the server closes the connection. */
static const char *await_reply(struct fixture *f, int link)
{
    size_t length = 0;
    for (ssize_t got = -1; got != 0 && (got > 0 || errno != ECONNRESET);) {
        uv_run(&f->loop, UV_RUN_ONCE);
        got = recv(link, f->reply + length, sizeof f->reply - 1 - length, MSG_DONTWAIT);
        length += got > 0 ? (size_t)got : 0;
    }
    f->reply[length] = '\0';
    close(link);
    return f->reply;
}

static void expect(struct fixture *f, const char *request, const char *status, const char *part)
{
    const char *reply = await_reply(f, send_request(f, request));
    if (!strstr(reply, status) || !strstr(reply, part))
        fail_msg("%s\nexpected %s and %s in:\n%s", request, status, part, reply);
}

static int start_hung_scrape(struct fixture *f)
{
    int link = send_request(f, GET("/metrics"));
    while (!f->readings_begun)
        uv_run(&f->loop, UV_RUN_ONCE);
    return link;
}

static void requests_are_answered_or_refused(void **state)
{
    static const struct {
        const char *request, *status, *part;
    } cases[] = {
        {GET("/v2/health/live?x=1"), " 200 ", "\r\n\r\n{\"live\":true}"},
        {GET("/v2/health/ready"), " 400 ", "{\"ready\":false}"},
        {"HEAD /v2/health/live HTTP/1.0\r\n\r\n", " 200 ", "Content-Type: application/json\r\n"},
        {"GET /v2/health/live HTTP/1.0\r\nContent-Length: 2\r\n\r\nhi", " 200 ", "live"},
        {"GET /v2/health/live HTTP/1.1\r\nHost: h\r\n\r\n" GET("/v2/health/ready"), " 200 ",
         " 400 "},
        {GET("/v2/models/net"), " 503 ", "not loaded"},
        {GET("/metrics/"), " 404 ", "{\"error\":"},
        {"POST /metrics HTTP/1.0\r\nContent-Length: 0\r\n\r\n", " 405 ", "Allow: GET, HEAD"},
    };
    struct fixture *f = *state;
    for (size_t i = 0; i < ARRAY_LEN(cases); i++)
        expect(f, cases[i].request, cases[i].status, cases[i].part);
    assert_null(strstr(await_reply(f, send_request(f, "nonsense\r\n\r\n")), " 200 "));
    assert_int_equal(f->readings_begun, 0);
}

static void a_hung_device_holds_back_only_its_own_readings(void **state)
{
    struct fixture *f = *state;
    int first = start_hung_scrape(f);
    close(send_request(f, GET("/metrics")));
    expect(f, GET("/v2/health/live"), " 200 ", "live");
    expect(f, GET("/metrics"), " 200 ", "\ngpud_connections 0\n");
    assert_non_null(strstr(await_reply(f, first), "\ngpud_connections 0\n"));
    assert_null(strstr(f->reply, "gpud_device_power_watts"));
    assert_int_equal(f->readings_begun, 1);

    sem_post(&f->permit);
    sem_post(&f->permit);
    expect(f, GET("/metrics"), " 200 ", "\ngpud_device_power_watts 70\n");
}

static void an_inference_waits_for_the_start_until_a_stop(void **state)
{
    struct fixture *f = *state;
    int link = send_request(f, "POST /v2/models/net/infer HTTP/1.0\r\nContent-Length: 13\r\n\r\n"
                               "{\"inputs\":[]}");
    while (mailbox_is_empty(&f->service.early))
        uv_run(&f->loop, UV_RUN_ONCE);
    f->stopped.run = on_stopped;
    service_stop(&f->service, 60000, &f->stopped);
    assert_non_null(strstr(await_reply(f, link), " 503 "));
}

static void closing_drops_a_waiting_scrape(void **state)
{
    struct fixture *f = *state;
    int link = start_hung_scrape(f);
    stop_at_once(f);
    assert_string_equal(await_reply(f, link), "");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(requests_are_answered_or_refused, start, stop),
        cmocka_unit_test_setup_teardown(a_hung_device_holds_back_only_its_own_readings, start,
                                        stop),
        cmocka_unit_test_setup_teardown(an_inference_waits_for_the_start_until_a_stop, start, stop),
        cmocka_unit_test_setup_teardown(closing_drops_a_waiting_scrape, start, stop),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
