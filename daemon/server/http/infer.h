/* infer.h: an inference over HTTP, whose tensors are JSON arrays or bytes that follow the JSON.
 *
 * Thread: the loop for the route; any for the two steps.
 */
#pragma once

#include "server/http/exchange.h"

#define WHOLE_BODY SIZE_MAX

struct http_call {
    struct oip_call call;
    size_t request_json_bytes; /* WHOLE_BODY unless the request says. */
    size_t reply_json_bytes;   /* 0 unless binary tensors follow. */
    enum encoding reply_encoding;
};

route_function route_infer;

/* decode.c */
uint64_t http_decode_effort_ns(const struct oip_call *call);
gpud_status http_decode(struct oip_call *call, gpud_error *err);

/* encode.c */
uint64_t http_encode_effort_ns(const struct oip_call *call);
gpud_status http_encode(struct oip_call *call, gpud_error *err);
