/* The commands that set up shared memory. Pinning blocks, so the pinner does them, in order. */
#include <stdlib.h>
#include <unistd.h>

#include "device/clients/lanes.h"
#include "server/native/commands.h"

/* A job may hold a descriptor, so a connection is not read while it has eight. */
#define JOB_WEIGHT_BYTES (MAX_HELD_BYTES / 8)

struct sharing_job {
    struct task task;
    struct connection *connection;
    gpud_status (*work)(struct sharing_job *job);
    int memfd; /* From the client, or for it. */
    uint64_t bytes;
    Gpud__Reply reply;
    Gpud__Lane lane;
    Gpud__Region region;
    gpud_error error;
};

static void answer(struct task *task)
{
    struct sharing_job *job = CONTAINER_OF(task, struct sharing_job, task);
    if (job->error.status == GPUD_OK)
        connection_reply(job->connection, &job->reply,
                         (struct attachment){.descriptor = job->memfd});
    else
        connection_refuse(job->connection, job->reply.id, &job->error);
    connection_end_job(job->connection, JOB_WEIGHT_BYTES);
    free(job);
}

static void run_on_pinner(struct task *task)
{
    struct sharing_job *job = CONTAINER_OF(task, struct sharing_job, task);
    job->error.status = job->work(job);
    task->run = answer;
    inbox_post(job->connection->server->inbox, task);
}

/* `model` has the work and its arguments. */
static gpud_status start(struct connection *connection, uint64_t id, struct sharing_job model,
                         gpud_error *err)
{
    struct sharing_job *job = malloc(sizeof *job);
    if (!job)
        return error_no_memory(err);
    *job = model;
    job->task.run = run_on_pinner;
    job->connection = connection;
    job->reply = reply_to(id, GPUD__REPLY__RESULT__NOT_SET);
    connection_begin_job(connection, JOB_WEIGHT_BYTES);
    device_post_to_pinner(connection->server->device, &job->task);
    return GPUD_OK;
}

static gpud_status open_lane(struct sharing_job *job)
{
    gpud__lane__init(&job->lane);
    job->reply.result_case = GPUD__REPLY__RESULT_LANE;
    job->reply.lane = &job->lane;
    return lanes_add(job->connection->device_client, &job->memfd, &job->error);
}

gpud_status command_open_lane(struct connection *connection, const Gpud__Request *request,
                              struct frame *frame, gpud_error *err)
{
    (void)frame;
    return start(connection, request->id, (struct sharing_job){.work = open_lane, .memfd = -1},
                 err);
}

static gpud_status add_region(struct sharing_job *job)
{
    gpud__region__init(&job->region);
    job->reply.result_case = GPUD__REPLY__RESULT_REGION;
    job->reply.region = &job->region;
    gpud_status status = device_client_add_region(job->connection->device_client, job->memfd,
                                                  job->bytes, &job->region.id, &job->error);
    close(job->memfd);
    job->memfd = -1;
    return status;
}

gpud_status command_add_region(struct connection *connection, const Gpud__Request *request,
                               struct frame *frame, gpud_error *err)
{
    if (frame->header.descriptors == 0)
        return error_set(err, GPUD_INVALID, "AddRegion needs a memfd, and none came");
    if (frame->descriptor < 0)
        return error_set(err, GPUD_BUSY, "the daemon has reached its limit of open files");
    struct sharing_job job = {
        .work = add_region, .memfd = frame->descriptor, .bytes = request->add_region->bytes};
    gpud_status status = start(connection, request->id, job, err);
    if (status == GPUD_OK)
        frame->descriptor = -1;
    return status;
}

static gpud_status remove_region(struct sharing_job *job)
{
    return device_client_remove_region(job->connection->device_client, job->region.id, &job->error);
}

gpud_status command_remove_region(struct connection *connection, const Gpud__Request *request,
                                  struct frame *frame, gpud_error *err)
{
    (void)frame;
    struct sharing_job job = {
        .work = remove_region, .memfd = -1, .region.id = request->remove_region->id};
    return start(connection, request->id, job, err);
}
