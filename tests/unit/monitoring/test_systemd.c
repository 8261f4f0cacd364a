#include "../unit.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/un.h>
#include <unistd.h>

#include "server/systemd.h"

/* Returns the next notification, or "" if none has been sent. */
static const char *take(int manager)
{
    static char message[256];
    ssize_t got = recv(manager, message, sizeof message - 1, MSG_DONTWAIT);
    message[got > 0 ? got : 0] = '\0';
    return message;
}

static int open_manager(void)
{
    struct sockaddr_un address = {AF_UNIX};
    int length = snprintf(address.sun_path, sizeof address.sun_path, "@gpud-test-%d", getpid());
    setenv("NOTIFY_SOCKET", address.sun_path, 1);
    address.sun_path[0] = '\0';
    socklen_t bytes = (socklen_t)(offsetof(struct sockaddr_un, sun_path) + (size_t)length);
    int manager = socket(AF_UNIX, SOCK_DGRAM, 0);
    assert_int_equal(bind(manager, (struct sockaddr *)&address, bytes), 0);
    return manager;
}

static const char *take_after_tick(uv_loop_t *loop, int manager)
{
    while (take(manager)[0])
        continue;
    uv_run(loop, UV_RUN_ONCE);
    return take(manager);
}

static void the_watchdog_is_fed_only_while_the_device_makes_progress(void **state)
{
    int manager = open_manager();
    setenv("WATCHDOG_USEC", "20000", 1);
    unsetenv("WATCHDOG_PID");
    struct stats stats = {0};
    struct systemd s;
    uv_loop_t loop;
    assert_int_equal(uv_loop_init(&loop), 0);

    systemd_starting(&s, &loop, &stats);
    assert_non_null(strstr(take(manager), "EXTEND_TIMEOUT_USEC="));
    assert_false(uv_loop_alive(&loop));
    uv_ref((uv_handle_t *)&s.timer);
    systemd_ready(&s);
    assert_non_null(strstr(take(manager), "READY=1"));

    assert_string_equal(take_after_tick(&loop, manager), "WATCHDOG=1");
    stats.heartbeat_ns = 1; /* At boot. */
    assert_string_equal(take_after_tick(&loop, manager), "");
    assert_true(s.stalled);
    stats.heartbeat_ns = UINT64_MAX; /* Never in the past. */
    assert_string_equal(take_after_tick(&loop, manager), "WATCHDOG=1");

    while (take(manager)[0])
        continue;
    systemd_stopping(&s);
    assert_non_null(strstr(take(manager), "STOPPING=1"));
    assert_string_equal(take_after_tick(&loop, manager), "");
    assert_int_equal(uv_loop_close(&loop), 0);
    close(manager);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_watchdog_is_fed_only_while_the_device_makes_progress),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
