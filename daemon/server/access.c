#include "server/access.h"

#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <grp.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/log.h"
#include "server/credentials.h"

/* Blanks around the token are dropped, since editors and `echo` add them. */
static gpud_status keep_token(struct access_rules *access, const char *text, size_t bytes,
                              gpud_error *err)
{
    while (bytes > 0 && isspace((unsigned char)text[bytes - 1]))
        bytes--;
    for (; bytes > 0 && isspace((unsigned char)*text); bytes--)
        text++;
    bool valid = bytes >= MIN_TOKEN_BYTES && bytes <= MAX_TOKEN_BYTES;
    for (size_t i = 0; valid && i < bytes; i++)
        valid = isgraph((unsigned char)text[i]);
    if (!valid)
        return error_set(err, GPUD_INVALID,
                         "expected one word of %d to %d printable ASCII characters; make one "
                         "with: head -c 24 /dev/urandom | base64",
                         MIN_TOKEN_BYTES, MAX_TOKEN_BYTES);
    memcpy(access->token, text, bytes);
    return GPUD_OK;
}

static gpud_status read_token(struct access_rules *access, const char *path, gpud_error *err)
{
    char text[2 * MAX_TOKEN_BYTES];
    struct stat info;
    int file = open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    ssize_t bytes = file >= 0 && fstat(file, &info) == 0 ? read(file, text, sizeof text) : -1;
    gpud_status status = bytes < 0 ? error_set(err, GPUD_INVALID, "%s", strerror(errno))
                                   : keep_token(access, text, (size_t)bytes, err);
    if (file >= 0)
        close(file);
    if (status != GPUD_OK)
        error_prefix(err, "the token file %s", path);
    else if (info.st_mode & S_IROTH)
        log_warning("every user may read the token file; to mend that: chmod o-r %s", path);
    return status;
}

static gpud_status find_group(const char *name, gid_t *out, gpud_error *err)
{
    const struct group *group = getgrnam(name);
    char *end;
    unsigned long number = strtoul(name, &end, 10);
    if (!group && (!isdigit((unsigned char)*name) || *end || number >= UINT32_MAX))
        return error_set(err, GPUD_INVALID, "admin-group: there is no group '%s'", name);
    *out = group ? group->gr_gid : (gid_t)number;
    return GPUD_OK;
}

gpud_status access_init(struct access_rules *access, const char *token_file,
                        const char *admin_group, enum right of_anyone, gpud_error *err)
{
    *access = (struct access_rules){.of_anyone = of_anyone, .has_admin_group = admin_group != NULL};
    gpud_status status = token_file ? read_token(access, token_file, err) : GPUD_OK;
    if (status == GPUD_OK && admin_group)
        status = find_group(admin_group, &access->admin_group, err);
    return status;
}

gpud_status access_check_address(const struct access_rules *access, const struct sockaddr *address,
                                 gpud_error *err)
{
    if (access->token[0] || access->of_anyone != RIGHT_NONE || address->sa_family == AF_UNIX ||
        credentials_is_loopback(address))
        return GPUD_OK;
    return error_set(err, GPUD_DENIED,
                     "other hosts could reach it; give --token-file FILE, or let anyone in with "
                     "--open-access infer");
}

/* How long this takes depends only on the length of `shown`. */
static bool token_matches(const struct access_rules *access, const char *shown)
{
    size_t length = shown ? strnlen(shown, sizeof access->token) : 0;
    if (length == 0 || length > MAX_TOKEN_BYTES)
        return false;
    volatile char difference = 0;
    for (size_t i = 0; i <= length; i++)
        difference = (char)(difference | (shown[i] ^ access->token[i]));
    return difference == 0;
}

static bool is_administrator(const struct access_rules *access, int socket)
{
    uid_t user;
    if (credentials_user(socket, &user) && (user == 0 || user == geteuid()))
        return true;
    return access->has_admin_group && credentials_has_group(socket, access->admin_group);
}

gpud_status access_refuse_admin(gpud_error *err)
{
    return error_set(err, GPUD_DENIED,
                     "only the daemon's user, root, its admin-group and those who show its token "
                     "may load or unload models");
}

gpud_status access_check(const struct access_rules *access, int socket, const char *token,
                         enum right wanted, gpud_error *err)
{
    if (wanted <= access->of_anyone || token_matches(access, token))
        return GPUD_OK;
    /* The token is needed over loopback too, since the other end may be a proxy for remote
     * clients. */
    if (access->token[0] && !credentials_is_unix(socket))
        return error_set(err, GPUD_DENIED, "%s",
                         token && *token ? "the token is wrong"
                                         : "this daemon asks for a token; set GPUD_TOKEN, or send "
                                           "it as \"Authorization: Bearer TOKEN\"");
    if (wanted == RIGHT_INFER || is_administrator(access, socket))
        return GPUD_OK;
    return access_refuse_admin(err);
}

const char *access_bearer(const char *authorization)
{
    static const char scheme[] = "Bearer ";
    if (!authorization || strncasecmp(authorization, scheme, strlen(scheme)) != 0)
        return NULL;
    const char *token = authorization + strlen(scheme);
    return token + strspn(token, " ");
}
