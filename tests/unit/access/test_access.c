#include <arpa/inet.h>
#include <grp.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "server/access.h"
#include "server/credentials.h"
#include "tests/unit/unit.h"

#define TOKEN "0123456789abcdef"
#define STRANGER 64001
#define ADMINS 64002

static const struct access_rules plain,
    guarded = {TOKEN}, open_to_infer = {.of_anyone = RIGHT_INFER},
    guarded_admin = {TOKEN, RIGHT_INFER}, open_to_all = {.of_anyone = RIGHT_ADMIN},
    with_group = {.has_admin_group = true, .admin_group = ADMINS};

static void only_loopback_is_safe_without_a_word(void **state)
{
    static const struct {
        const char *host;
        bool safe;
    } cases[] = {
        {"127.0.0.1", true},
        {"127.9.8.7", true},
        {"::1", true},
        {"::ffff:127.0.0.1", true},
        {"0.0.0.0", false},
        {"192.0.2.1", false},
        {"::", false},
        {"::ffff:192.0.2.127", false},
        {"2001:db8::7f00:1", false},
    };
    for (size_t i = 0; i < ARRAY_LEN(cases); i++) {
        struct sockaddr_in v4 = {AF_INET};
        struct sockaddr_in6 v6 = {AF_INET6};
        bool is_v4 = inet_pton(AF_INET, cases[i].host, &v4.sin_addr);
        assert_true(is_v4 || inet_pton(AF_INET6, cases[i].host, &v6.sin6_addr));
        const struct sockaddr *address = is_v4 ? (void *)&v4 : (void *)&v6;
        if ((access_check_address(&plain, address, NULL) == GPUD_OK) != cases[i].safe)
            fail_msg("%s", cases[i].host);
        assert_int_equal(access_check_address(&guarded, address, NULL), GPUD_OK);
        assert_int_equal(access_check_address(&open_to_infer, address, NULL), GPUD_OK);
    }
}

/* A child process at the other end of a connection. It stays until the socket closes. */
struct caller {
    pid_t pid;
    int socket;
};

static struct caller call_as(int family, uid_t user, gid_t extra_group)
{
    union {
        struct sockaddr any;
        struct sockaddr_in v4;
        struct sockaddr_storage room;
    } address = {.v4 = {(sa_family_t)family, 0, {htonl(INADDR_LOOPBACK)}}};
    /* With only a family, a Unix socket gets an abstract name of its own. */
    socklen_t bytes = family == AF_UNIX ? sizeof(sa_family_t) : sizeof address.v4;
    int listener = socket(family, SOCK_STREAM, 0);
    assert_true(bind(listener, &address.any, bytes) == 0 && listen(listener, 1) == 0);
    bytes = sizeof address;
    assert_int_equal(getsockname(listener, &address.any, &bytes), 0);
    pid_t pid = fork();
    if (pid == 0) {
        bool became = user == geteuid() ||
                      (setgroups(1, &extra_group) == 0 && setgid(user) == 0 && setuid(user) == 0);
        int own = socket(family, SOCK_STREAM, 0);
        _exit(connect(own, &address.any, bytes) != 0 || read(own, &bytes, 1) != 0 || !became);
    }
    struct caller caller = {pid, accept(listener, NULL, NULL)};
    close(listener);
    return caller;
}

static void hang_up(struct caller caller)
{
    int status;
    shutdown(caller.socket, SHUT_WR);
    assert_true(waitpid(caller.pid, &status, 0) == caller.pid && status == 0);
}

struct row {
    const char *name;
    const struct access_rules *access;
    int family;
    const char *token;
    enum right right;
    gid_t group;
};

static void check_rows(const struct row *rows, size_t count, uid_t user)
{
    for (const struct row *row = rows; row < rows + count; row++) {
        struct caller caller = call_as(row->family, user, row->group);
        for (enum right wanted = RIGHT_INFER; wanted <= RIGHT_ADMIN; wanted++) {
            gpud_status status = access_check(row->access, caller.socket, row->token, wanted, NULL);
            if (status != (wanted <= row->right ? GPUD_OK : GPUD_DENIED))
                fail_msg("%s: right %d gives status %d", row->name, wanted, status);
        }
        hang_up(caller);
        close(caller.socket);
    }
}

static void the_daemons_own_user_needs_a_token_only_over_tcp(void **state)
{
    static const struct row rows[] = {
        {"unix", &plain, AF_UNIX, NULL, RIGHT_ADMIN},
        {"unix, another daemon's token", &guarded, AF_UNIX, "other", RIGHT_ADMIN},
        {"tcp, right token", &guarded, AF_INET, TOKEN, RIGHT_ADMIN},
        {"tcp, no token", &guarded, AF_INET, NULL, RIGHT_NONE},
        {"tcp, empty token", &guarded, AF_INET, "", RIGHT_NONE},
        {"tcp, a prefix", &guarded, AF_INET, "0123456789abcde", RIGHT_NONE},
        {"tcp, a longer token", &guarded, AF_INET, TOKEN "0", RIGHT_NONE},
        {"tcp, first byte wrong", &guarded, AF_INET, "1123456789abcdef", RIGHT_NONE},
        {"tcp, open to infer", &guarded_admin, AF_INET, NULL, RIGHT_INFER},
    };
    check_rows(rows, ARRAY_LEN(rows), geteuid());
}

static void another_user_may_infer_but_not_administer(void **state)
{
    static const struct row rows[] = {
        {"unix", &plain, AF_UNIX, NULL, RIGHT_INFER},
        {"unix, a token that nobody set", &plain, AF_UNIX, "", RIGHT_INFER},
        {"unix, right token", &guarded, AF_UNIX, TOKEN, RIGHT_ADMIN},
        {"unix, not in the group", &with_group, AF_UNIX, NULL, RIGHT_INFER},
        {"unix, in the group", &with_group, AF_UNIX, NULL, RIGHT_ADMIN, ADMINS},
        {"tcp", &plain, AF_INET, NULL, RIGHT_INFER},
        {"tcp, open to infer", &open_to_infer, AF_INET, NULL, RIGHT_INFER},
        {"tcp, open to all", &open_to_all, AF_INET, NULL, RIGHT_ADMIN},
    };
    if (geteuid() != 0)
        skip(); /* Only root can become another user. */
    check_rows(rows, ARRAY_LEN(rows), STRANGER);
}

static void a_loopback_peer_has_a_user_until_it_closes(void **state)
{
    uid_t user, expected = geteuid() == 0 ? STRANGER : geteuid();
    struct caller caller = call_as(AF_INET, expected, 0);
    bool known = credentials_user(caller.socket, &user);
    assert_true(!known || user == expected);
    hang_up(caller);
    assert_false(credentials_user(caller.socket, &user));
    close(caller.socket);
    if (!known)
        skip(); /* This kernel or sandbox has no sock_diag. */
}

static void a_bearer_header_gives_its_token(void **state)
{
    assert_string_equal(access_bearer("Bearer " TOKEN), TOKEN);
    assert_string_equal(access_bearer("bearer   " TOKEN), TOKEN);
    assert_null(access_bearer("Basic " TOKEN));
    assert_null(access_bearer("Bearer"));
    assert_null(access_bearer(NULL));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(only_loopback_is_safe_without_a_word),
        cmocka_unit_test(the_daemons_own_user_needs_a_token_only_over_tcp),
        cmocka_unit_test(another_user_may_infer_but_not_administer),
        cmocka_unit_test(a_loopback_peer_has_a_user_until_it_closes),
        cmocka_unit_test(a_bearer_header_gives_its_token),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
