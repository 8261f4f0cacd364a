/* commands.h: what the native protocol's requests do. Thread: the loop. */
#pragma once

#include "server/native/connection.h"

/* Decodes a frame and runs its command, which may take the frame's memory or descriptor. A failure
 * here is a breach of the protocol, and ends the connection. */
gpud_status commands_run(struct connection *connection, struct frame *frame, gpud_error *err);

/* A command that succeeds sends its own reply, now or later. A failure is sent for it. */
typedef gpud_status command_function(struct connection *connection, const Gpud__Request *request,
                                     struct frame *frame, gpud_error *err);

command_function command_infer, command_cancel;                                /* infer.c */
command_function command_alloc_tensor, command_free_tensor, command_copy;      /* tensors.c */
command_function command_change_model;                                         /* loading.c */
command_function command_profile;                                              /* profile.c */
command_function command_report;                                               /* reports.c */
command_function command_open_lane, command_add_region, command_remove_region; /* sharing.c */

struct request;

/* Begins a request with an Infer's model, options and tensors. A failure is left in the request. */
void infer_read_call(struct request *request, struct connection *connection,
                     const Gpud__Infer *infer, const struct frame *frame);

static inline Gpud__Reply reply_to(uint64_t id, Gpud__Reply__ResultCase result)
{
    Gpud__Reply reply = GPUD__REPLY__INIT;
    reply.id = id;
    reply.result_case = result;
    return reply;
}
