/* exchange.h: one HTTP request, from its headers to the end of its response, and the server that
 * it belongs to.
 *
 * Thread: the loop.
 * Ownership: libmicrohttpd says when an exchange ends, and never does while it is suspended.
 */
#pragma once

#include <microhttpd.h>

#include "server/oip/call.h"
#include "server/oip/describe.h"
#include "server/oip/repository_op.h"

#define JSON_TYPE "application/json"
#define JSON_LENGTH_HEADER "Inference-Header-Content-Length"

struct http {
    struct frontend frontend;
    struct service *service;
    struct MHD_Daemon *daemon;
    struct list exchanges;

    uv_poll_t events;
    uv_idle_t soon;
    uv_timer_t timeouts, sweeps;
    int open_handles;
    struct scraper *scraper;
};

struct exchange;

/* Runs once the body has come. It gives the exchange an answer or a failure, or suspends it. */
typedef void route_function(struct exchange *exchange);

struct route {
    const char *method;
    const char *path; /* With {model} or {version} for a segment, and * for all the rest. */
    enum right right;
    route_function *run;
    describe_function *describe; /* For the routes that only answer a question. */
    bool takes_tensors;
};

struct exchange {
    struct http *http;
    struct client *client;
    struct MHD_Connection *connection;
    struct list in_http;

    const struct route *route;
    struct question question;
    struct blob body;
    bool has_run, is_suspended, has_hung_up;
    struct oip_call *call;           /* While one runs for it. */
    struct repository_op *operation; /* Likewise. */
    struct list in_scraper;          /* While it waits for the device's readings. */

    /* The response. A failure in `error` replaces the reply, and gives the code if that is 0. */
    unsigned code;
    gpud_error error;
    struct blob reply;
    const char *content_type;
    enum encoding reply_encoding;
    size_t json_bytes; /* If binary tensors follow the JSON. */

    char path[]; /* The question's names point into it. */
};

/* NULL if it was not sent. */
const char *exchange_header(const struct exchange *exchange, const char *name);

void exchange_suspend(struct exchange *exchange);

/* The response is sent soon after. */
void exchange_resume(struct exchange *exchange);

/* Ends the exchange if its client had gone by the last time that this was called. */
void exchange_sweep(struct exchange *exchange);

/* Has libmicrohttpd do what it can, before the loop next sleeps. */
void http_run_soon(struct http *http);

/* libmicrohttpd's callbacks. The first takes the `struct http`. */
enum MHD_Result exchange_on_request(void *http, struct MHD_Connection *connection, const char *path,
                                    const char *method, const char *version, const char *body,
                                    size_t *body_bytes, void **context);
void exchange_on_completed(void *unused, struct MHD_Connection *connection, void **context,
                           enum MHD_RequestTerminationCode reason);
