/* connection.h: one socket of the native protocol: its frames in, its replies out, and the bounds
 * on what it may make the daemon hold.
 *
 * Thread: the loop.
 * Ownership: it frees itself once it is closed and no job of it is out with another thread.
 */
#pragma once

#include "device/clients/client.h"
#include "gpud.pb-c.h"
#include "proto/frame.h"
#include "server/server.h"

/* A connection is not read while its jobs and unsent replies weigh this much. */
#define MAX_HELD_BYTES (64 * MIB)

struct connection {
    uv_poll_t poll;
    int socket, events;
    struct server *server;
    struct list in_server;
    struct device_client *device_client;
    uint64_t opened_ms, read_ms, written_ms; /* By the loop's clock. */
    bool local, greeted, may_administer, shares_memory;
    bool closed, handle_closed;

    struct frame_reader reader;
    size_t charged_bytes; /* To the server's payloads, for the frame that is being read. */
    struct list replies;
    size_t unsent_bytes;
    size_t jobs, job_bytes;
    atomic_size_t output_bytes; /* Allocated, and not yet sent. */
};

/* What follows a reply's message. The connection takes the memory and the descriptor. */
struct attachment {
    void *payload;
    size_t payload_bytes;
    bool is_output; /* Its size is counted in `output_bytes`. */
    int descriptor;
};

#define NO_ATTACHMENT ((struct attachment){.descriptor = -1})

/* Takes the socket, and closes it if there is no memory. */
void connection_open(struct server *server, int socket);

/* Instead of opening it: says why, as far as the socket takes that at once, and closes it. */
void connection_turn_away(int socket, gpud_error *why);

/* Harmless if it is closed already. */
void connection_close(struct connection *connection);

/* Reads, writes or closes as its state and the server's now demand. */
void connection_update(struct connection *connection);

/* Closes it if it has not said Hello in time, or holds memory with a frame that has stalled. To be
 * called about once a second. */
void connection_sweep(struct connection *connection);

/* Both do nothing on a closed connection. */
void connection_reply(struct connection *connection, const Gpud__Reply *reply,
                      struct attachment attachment);
void connection_refuse(struct connection *connection, uint64_t id, const gpud_error *err);

/* Memory for a reply's tensors, within the connection's limit. Thread: any, during a job. */
gpud_status connection_new_output(struct connection *connection, size_t bytes,
                                  struct attachment *out, gpud_error *err);

/* For one that will not be sent after all. */
void connection_free_attachment(struct connection *connection, struct attachment attachment);

/* A frame's memory, which a job keeps. A zeroed struct is none. */
struct kept_frame {
    void *memory;
    size_t charged_bytes;
};

struct kept_frame connection_keep_frame(struct connection *connection, struct frame *frame);
void connection_free_frame(struct connection *connection, struct kept_frame kept);

/* Why a frame came without its payload. */
gpud_status connection_explain_drop(const struct connection *connection, const struct frame *frame,
                                    gpud_error *err);

/* Around work that another thread does for it. Ending may free the connection. */
void connection_begin_job(struct connection *connection, size_t weight_bytes);
void connection_end_job(struct connection *connection, size_t weight_bytes);
