/* gpud_profile(): a call on the socket whose reply is a report. It is never repeated. */
#include <string.h>

#include "lib/calls/call.h"

static gpud_status ask(struct client_call *call, char **json, gpud_error *err)
{
    struct link *link = call->home;
    gpud_status status =
        link ? GPUD_OK : client_link(call->model->client, call->pending.deadline_ns, &link, err);
    if (status == GPUD_OK)
        status = call_begin_try(call, link, err);
    if (status == GPUD_OK)
        status = call_send_as(call, GPUD__REQUEST__COMMAND_PROFILE, true, err);
    if (status != GPUD_OK)
        return status;
    const struct frame *frame = &call->pending.frame;
    *json = strndup((const char *)frame->payload, frame->header.payload_bytes);
    return *json ? GPUD_OK : error_no_memory(err);
}

gpud_status gpud_profile(gpud_model *model, const gpud_tensor *inputs, size_t input_count,
                         char **json, gpud_error *err)
{
    if (!json)
        return missing(err, "json");
    *json = NULL;
    struct client_call call;
    gpud_status status = call_prepare(&call, model, inputs, input_count, NULL, 0, NULL, err);
    if (status == GPUD_OK)
        status = ask(&call, json, err);
    call_end(&call);
    return status;
}
