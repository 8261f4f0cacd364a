#include "server/http/infer.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

#define MAX_LENGTH_DIGITS 18

static void deliver(struct oip_call *call)
{
    const struct http_call *own = CONTAINER_OF(call, struct http_call, call);
    struct exchange *exchange = call->owner;
    if (call->request.error.status != GPUD_OK) {
        exchange->error = call->request.error;
    } else {
        exchange->reply = blob_move(&call->reply);
        exchange->reply_encoding = own->reply_encoding;
        exchange->json_bytes = own->reply_json_bytes;
        exchange->content_type = own->reply_json_bytes ? "application/octet-stream" : JSON_TYPE;
    }
    exchange->call = NULL;
    exchange_resume(exchange);
}

/* Reads the likes of "deflate;q=0.5, gzip". */
static enum encoding preferred_encoding(const char *list)
{
    enum encoding best = ENCODING_IDENTITY;
    double best_weight = 0;
    while (*(list += strspn(list, ", \t"))) {
        size_t item_bytes = strcspn(list, ","), name_bytes = strcspn(list, ",; \t");
        const char *equals = memchr(list, '=', item_bytes);
        double weight = equals ? strtod(equals + 1, NULL) : 1;
        for (enum encoding encoding = 0; encoding < ENCODING_COUNT; encoding++) {
            const char *name = encoding_names[encoding];
            if (weight > best_weight && strncasecmp(list, name, name_bytes) == 0 &&
                !name[name_bytes]) {
                best = encoding;
                best_weight = weight;
            }
        }
        list += item_bytes;
    }
    return best;
}

static gpud_status read_headers(const struct exchange *exchange, struct http_call *own,
                                gpud_error *err)
{
    const char *accepted = exchange_header(exchange, MHD_HTTP_HEADER_ACCEPT_ENCODING);
    const char *encoding = exchange_header(exchange, MHD_HTTP_HEADER_CONTENT_ENCODING);
    const char *length = exchange_header(exchange, JSON_LENGTH_HEADER);
    size_t digits = length ? strspn(length, "0123456789") : 0;
    if (length && (digits == 0 || digits > MAX_LENGTH_DIGITS || length[digits]))
        return error_set(err, GPUD_INVALID, "expected a number in %s, got '%.32s'",
                         JSON_LENGTH_HEADER, length);
    own->request_json_bytes = length ? strtoull(length, NULL, 10) : WHOLE_BODY;
    own->reply_encoding = preferred_encoding(accepted ? accepted : "");
    return encoding ? encoding_parse(encoding, &own->call.encoding, err) : GPUD_OK;
}

void route_infer(struct exchange *exchange)
{
    static const struct call_ops ops = {sizeof(struct http_call),
                                        {http_decode_effort_ns, http_decode},
                                        {http_encode_effort_ns, http_encode},
                                        deliver};
    if (call_new(&ops, exchange->client, &exchange->call, &exchange->error) != GPUD_OK)
        return;
    struct oip_call *call = exchange->call;
    gpud_error *err = &call->request.error;
    call->owner = exchange;
    call->body = blob_move(&exchange->body);
    call->version = call_keep(call, exchange->question.version, err);
    call->model = call->version ? call_keep(call, exchange->question.model, err) : NULL;
    if (call->model)
        read_headers(exchange, CONTAINER_OF(call, struct http_call, call), err);
    exchange_suspend(exchange);
    call_start(call);
}
