#include "own_daemon.h"

#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/unit/onnx/wire.h"
#include "tests/unit/unit.h"

#define ROWS FLOATS("1{2'n'}" SIZE(4))
#define NET                                                                             \
    MODEL(INPUT("a", ROWS) INPUT("b", ROWS) OUTPUT("sum", ROWS) OUTPUT("negated", ROWS) \
              NODE("Add", IN("a") IN("b") OUT("sum")) NODE("Neg", IN("a") OUT("negated")))

static void model_path(const struct own_daemon *d, char path[64])
{
    snprintf(path, 64, "%s/net.onnx", d->folder);
}

static void make_folder(struct own_daemon *d)
{
    char path[64];
    snprintf(d->folder, sizeof d->folder, "/tmp/gpud-test-XXXXXX");
    assert_non_null(mkdtemp(d->folder));
    snprintf(d->socket, sizeof d->socket, "%s/gpud.sock", d->folder);
    snprintf(d->tcp, sizeof d->tcp, "127.0.0.1:0");
    model_path(d, path);
    wire_write(path, NET);
}

/* The log line that announces readiness ends with the TCP address. */
static void await_readiness(struct own_daemon *d)
{
    char log[4096] = "";
    const char *ready = NULL;
    for (size_t length = 0; !ready || !strchr(ready, '\n'); ready = strstr(log, "ready")) {
        ssize_t count = read(d->log, log + length, sizeof log - 1 - length);
        if (count <= 0)
            fail_msg("gpud did not start: %s", log);
        length += (size_t)count;
    }
    const char *address = strstr(ready, "127.0.0.1:");
    assert_true(address && sscanf(address, "%31s", d->tcp) == 1);
}

void own_daemon_start(struct own_daemon *d)
{
    if (!d->folder[0])
        make_folder(d);
    int log[2];
    assert_int_equal(pipe2(log, O_CLOEXEC), 0);
    d->pid = fork();
    if (d->pid == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        dup2(log[1], STDERR_FILENO);
        execl(DAEMON_PATH, "gpud", "--models", d->folder, "--socket", d->socket, "--listen", d->tcp,
              "--device", "cpu", NULL);
        _exit(127);
    }
    assert_true(d->pid > 0);
    close(log[1]);
    d->log = log[0];
    await_readiness(d);
}

void own_daemon_freeze(const struct own_daemon *d)
{
    int status;
    kill(d->pid, SIGSTOP);
    assert_true(waitpid(d->pid, &status, WUNTRACED) == d->pid && WIFSTOPPED(status));
}

void own_daemon_end(struct own_daemon *d, int signal)
{
    static char log[64 * 1024];
    /* SIGCONT must come first. At the daemon's exit, it would discard the SIGSTOP with which
     * LeakSanitizer stops each thread, and the leak check would wait for ever. */
    if (signal != SIGKILL)
        kill(d->pid, SIGCONT);
    kill(d->pid, signal);
    size_t length = 0;
    for (ssize_t count; (count = read(d->log, log + length, sizeof log - 1 - length)) > 0;)
        length += (size_t)count;
    log[length] = '\0';
    close(d->log);
    int status;
    assert_int_equal(waitpid(d->pid, &status, 0), d->pid);
    if (signal == SIGTERM && status != 0) {
        fputs(log, stderr);
        fail_msg("gpud ended with status %#x", (unsigned)status);
    }
}

void own_daemon_remove(struct own_daemon *d)
{
    char path[64];
    model_path(d, path);
    assert_int_equal(unlink(path), 0);
    assert_int_equal(rmdir(d->folder), 0); /* So the socket has gone too. */
}
