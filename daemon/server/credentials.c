#include "server/credentials.h"

#include <errno.h>
#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/sock_diag.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

union address {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
};

bool credentials_is_unix(int socket)
{
    int family = AF_UNSPEC;
    socklen_t bytes = sizeof family;
    return getsockopt(socket, SOL_SOCKET, SO_DOMAIN, &family, &bytes) == 0 && family == AF_UNIX;
}

bool credentials_is_loopback(const struct sockaddr *address)
{
    if (address->sa_family == AF_INET)
        return ntohl(((const struct sockaddr_in *)address)->sin_addr.s_addr) >> 24 ==
               IN_LOOPBACKNET;
    if (address->sa_family != AF_INET6)
        return false;
    const struct in6_addr *host = &((const struct sockaddr_in6 *)address)->sin6_addr;
    return IN6_IS_ADDR_LOOPBACK(host) ||
           (IN6_IS_ADDR_V4MAPPED(host) && host->s6_addr[12] == IN_LOOPBACKNET);
}

static void name_end(const union address *end, uint32_t host[4], uint16_t *port)
{
    *port = end->v4.sin_port; /* It lies at the same place in both families. */
    if (end->any.sa_family == AF_INET)
        host[0] = end->v4.sin_addr.s_addr;
    else
        memcpy(host, &end->v6.sin6_addr, sizeof end->v6.sin6_addr);
}

/* Asks the kernel who owns the TCP socket that goes from `peer` to `own`. */
static bool find_owner(const union address *peer, const union address *own, uid_t *user)
{
    struct {
        struct nlmsghdr header;
        struct inet_diag_req_v2 body;
    } question = {{sizeof question, SOCK_DIAG_BY_FAMILY, NLM_F_REQUEST},
                  {(uint8_t)peer->any.sa_family, IPPROTO_TCP,
                   .id.idiag_cookie = {INET_DIAG_NOCOOKIE, INET_DIAG_NOCOOKIE}}};
    name_end(peer, question.body.id.idiag_src, &question.body.id.idiag_sport);
    name_end(own, question.body.id.idiag_dst, &question.body.id.idiag_dport);
    struct {
        struct nlmsghdr header;
        struct inet_diag_msg body;
    } answer = {0};
    int kernel = socket(AF_NETLINK, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, NETLINK_SOCK_DIAG);
    if (kernel < 0)
        return false;
    bool answered = send(kernel, &question, sizeof question, 0) == sizeof question &&
                    recv(kernel, &answer, sizeof answer, 0) == sizeof answer;
    close(kernel);
    *user = answer.body.idiag_uid;
    /* A socket that its process has closed is reported as root's. */
    return answered && answer.header.nlmsg_type == SOCK_DIAG_BY_FAMILY &&
           answer.body.idiag_state == TCP_ESTABLISHED && answer.body.idiag_inode != 0;
}

static bool read_unix_peer(int socket, struct ucred *peer)
{
    socklen_t bytes = sizeof *peer;
    return credentials_is_unix(socket) &&
           getsockopt(socket, SOL_SOCKET, SO_PEERCRED, peer, &bytes) == 0;
}

bool credentials_user(int socket, uid_t *user)
{
    struct ucred local;
    if (read_unix_peer(socket, &local)) {
        *user = local.uid;
        return true;
    }
    union address peer = {.v6 = {0}}, own = {.v6 = {0}};
    socklen_t peer_bytes = sizeof peer, own_bytes = sizeof own;
    return getpeername(socket, &peer.any, &peer_bytes) == 0 && credentials_is_loopback(&peer.any) &&
           getsockname(socket, &own.any, &own_bytes) == 0 && find_owner(&peer, &own, user);
}

bool credentials_has_group(int socket, gid_t group)
{
    struct ucred peer;
    if (!read_unix_peer(socket, &peer))
        return false;
    if (peer.gid == group)
        return true;
    socklen_t bytes = 0;
    if (getsockopt(socket, SOL_SOCKET, SO_PEERGROUPS, NULL, &bytes) == 0 || errno != ERANGE)
        return false;
    gid_t *groups = malloc(bytes);
    bool found = false;
    if (groups && getsockopt(socket, SOL_SOCKET, SO_PEERGROUPS, groups, &bytes) == 0) {
        for (size_t i = 0; i < bytes / sizeof *groups; i++)
            found |= groups[i] == group;
    }
    free(groups);
    return found;
}
