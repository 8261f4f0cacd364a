/* Requests of the Open Inference Protocol, served by the real frontends. The first byte has the
 * flags below, and above them chooses an HTTP or a gRPC method. The rest is parts, with SEPARATOR
 * between them. Over HTTP, each part is a request: its path after "/v2/models/" and its headers,
 * then a zero, then its body. Over gRPC, each is a message of one call. */
#include <errno.h>
#include <nghttp2/nghttp2.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <sys/un.h>
#include <unistd.h>

#include "daemon.h"
#include "fuzz.h"
#include "server/grpc/grpc.h"
#include "server/grpc/message.h"
#include "server/http/http.h"
#include "server/oip/sequence.h"

/* oip_seeds.py has these too. */
enum {
    OVER_GRPC = 1,
    GZIPPED = 2, /* Of gRPC's messages. */
    METHOD_UNIT = 4
};

#define SEPARATOR "\n--\n"

static const char *const http_methods[] = {"POST", "GET"};
static const char *const grpc_methods[] = {"ModelInfer",  "ModelStreamInfer", "ModelMetadata",
                                           "ModelConfig", "ModelStatistics",  "RepositoryIndex"};

/* So that all of an input fits in a socket's buffer, and each message in one frame. */
#define MAX_INPUT_BYTES (8 * KIB)
#define MAX_PARTS 16

struct address {
    struct sockaddr_un name;
    socklen_t bytes;
};

static struct fuzz_daemon d = {.config.models = OIP_MODELS};
static struct service service;
static struct address http_address, grpc_address;

/* Given no name, the kernel chooses a free one. */
static int listen_anywhere(struct address *out)
{
    *out = (struct address){{AF_UNIX}, sizeof out->name};
    struct sockaddr *name = (struct sockaddr *)&out->name;
    const int listener = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0);
    REQUIRE(bind(listener, name, sizeof(sa_family_t)) == 0 && listen(listener, 1) == 0 &&
            getsockname(listener, name, &out->bytes) == 0);
    return listener;
}

int LLVMFuzzerInitialize(int *argc, char ***argv)
{
    fuzz_daemon_init(&d);
    service_init(&service, &d.server, MIB);
    fuzz_daemon_start(&d);
    REQUIRE(http_open(&service, listen_anywhere(&http_address), device_backend(d.device), NULL) ==
            GPUD_OK);
    REQUIRE(grpc_open(&service, listen_anywhere(&grpc_address), NULL) == GPUD_OK);
    return 0;
}

static int connect_to(const struct address *address)
{
    const int client = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0);
    REQUIRE(connect(client, (const struct sockaddr *)&address->name, address->bytes) == 0);
    return client;
}

/* The daemon must end the connection by itself, and let go of all its calls. */
static void await_end(int client)
{
    static char reply[64 * KIB];
    for (ssize_t got = -1; got != 0;) {
        got = recv(client, reply, sizeof reply, 0);
        if (got < 0 && errno != EAGAIN)
            break;
        if (got < 0)
            uv_run(&d.loop, UV_RUN_NOWAIT);
    }
    close(client);
    while (service.clients > 0)
        uv_run(&d.loop, UV_RUN_NOWAIT);
}

/* Takes the first part off `rest`. */
static struct iovec next_part(struct iovec *rest, const char *separator, size_t separator_bytes)
{
    char *start = rest->iov_base, *end = memmem(start, rest->iov_len, separator, separator_bytes);
    const struct iovec part = {start, end ? (size_t)(end - start) : rest->iov_len};
    const size_t taken = part.iov_len + (end ? separator_bytes : 0);
    *rest = (struct iovec){start + taken, rest->iov_len - taken};
    return part;
}

static void ask_over_http(const char *method, struct iovec body)
{
    const struct iovec head = next_part(&body, "", 1);
    const int client = connect_to(&http_address);
    REQUIRE(dprintf(client, "%s /v2/models/%.*sConnection: close\r\nContent-Length: %zu\r\n\r\n",
                    method, (int)head.iov_len, (const char *)head.iov_base, body.iov_len) > 0);
    REQUIRE(writev(client, &body, 1) == (ssize_t)body.iov_len);
    /* Its own headers may promise more than this. */
    shutdown(client, SHUT_WR);
    await_end(client);
}

static void send_frame(int client, uint8_t type, uint8_t flags, uint8_t stream, struct iovec first,
                       struct iovec second)
{
    const size_t bytes = first.iov_len + second.iov_len;
    uint8_t header[] = {0, (uint8_t)(bytes >> 8), (uint8_t)bytes, type, flags, 0, 0, 0, stream};
    const struct iovec parts[] = {{header, sizeof header}, first, second};
    REQUIRE(writev(client, parts, ARRAY_LEN(parts)) == (ssize_t)(sizeof header + bytes));
}

/* As HPACK literals. */
static void send_headers(int client, const char *method)
{
    char path[128], block[512], *next = block;
    snprintf(path, sizeof path, "/inference.GRPCInferenceService/%s", method);
    const char *const headers[][2] = {
        {":method", "POST"}, {":scheme", "http"},       {":authority", "fuzzer"},
        {":path", path},     {"grpc-encoding", "gzip"}, {"content-type", "application/grpc"}};
    for (size_t i = 0; i < ARRAY_LEN(headers); i++)
        next += sprintf(next, "%c%c%s%c%s", 0, (int)strlen(headers[i][0]), headers[i][0],
                        (int)strlen(headers[i][1]), headers[i][1]);
    send_frame(client, NGHTTP2_HEADERS, NGHTTP2_FLAG_END_HEADERS, 1,
               (struct iovec){block, (size_t)(next - block)}, (struct iovec){0});
}

static void ask_over_grpc(const char *method, bool is_gzipped, struct iovec rest)
{
    /* The client's windows open wide, so that no reply waits for it. */
    uint8_t window[] = {0, NGHTTP2_SETTINGS_INITIAL_WINDOW_SIZE, 0x40, 0, 0, 0}, farewell[8] = {0};
    const struct iovec none = {0};
    const int client = connect_to(&grpc_address);
    REQUIRE(dprintf(client, NGHTTP2_CLIENT_MAGIC) > 0);
    send_frame(client, NGHTTP2_SETTINGS, 0, 0, (struct iovec){window, sizeof window}, none);
    send_frame(client, NGHTTP2_WINDOW_UPDATE, 0, 0, (struct iovec){window + 2, 4}, none);
    send_headers(client, method);
    for (int i = 0; i < MAX_PARTS && rest.iov_len > 0; i++) {
        const struct iovec message = next_part(&rest, SEPARATOR, strlen(SEPARATOR));
        uint8_t prefix[PREFIX_BYTES] = {is_gzipped, 0, 0, (uint8_t)(message.iov_len >> 8),
                                        (uint8_t)message.iov_len};
        send_frame(client, NGHTTP2_DATA, 0, 1, (struct iovec){prefix, sizeof prefix}, message);
    }
    send_frame(client, NGHTTP2_DATA, NGHTTP2_FLAG_END_STREAM, 1, none, none);
    send_frame(client, NGHTTP2_GOAWAY, 0, 0, (struct iovec){farewell, sizeof farewell}, none);
    await_end(client);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes)
{
    if (bytes < 2 || bytes > MAX_INPUT_BYTES)
        return 0;
    const size_t method = data[0] / METHOD_UNIT;
    struct iovec rest = {(void *)(data + 1), bytes - 1};
    if (data[0] & OVER_GRPC) {
        ask_over_grpc(grpc_methods[method % ARRAY_LEN(grpc_methods)], data[0] & GZIPPED, rest);
    } else {
        for (int i = 0; i < MAX_PARTS && rest.iov_len > 0; i++)
            ask_over_http(http_methods[method % ARRAY_LEN(http_methods)],
                          next_part(&rest, SEPARATOR, strlen(SEPARATOR)));
    }
    /* One input must leave nothing for the next. */
    sequences_close(service.sequences);
    service.sequences = NULL;
    REQUIRE(service.budget.used_bytes == 0);
    return 0;
}
