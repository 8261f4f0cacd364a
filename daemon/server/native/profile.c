/* The Profile command: a call that wants no outputs, and then the times of its plan's steps. */
#include "device/plans/profile.h"

#include "common/json.h"
#include "device/plans/model.h"
#include "ir/print.h"
#include "ir/traffic.h"
#include "server/native/commands.h"

/* A step that stands for more than this many is named by the first of them. */
#define MAX_NAMED_STEPS 3

struct work {
    double us, flops, bytes;
};

struct profile_job {
    struct connection *connection;
    size_t weight_bytes;
    struct kept_frame frame;
    struct request request;
    struct profile profile;
    struct task task;

    /* The loader's, then the device thread's, and then the loop's. */
    struct traffic *traffic;
    json_t *steps, *report; /* NULL once memory has run out. */
    struct work total;
    int64_t timed_units;
};

/* JSON has no number for the share of nothing, so that is null. */
static json_t *share_of(double part, double whole)
{
    return whole > 0 ? json_real(part / whole) : json_null();
}

static json_t *describe_work(struct work work, const struct backend *backend)
{
    const double seconds = work.us / 1e6;
    return json_pack("{sf sf sf so so}", "us", work.us, "flops", work.flops, "bytes", work.bytes,
                     "arithmetic_share", share_of(work.flops, backend->peak_flops * seconds),
                     "bandwidth_share", share_of(work.bytes, backend->peak_bytes_per_s * seconds));
}

static json_t *take_text(struct text *text)
{
    json_t *value = text->failed ? NULL : text_of(text->chars ? text->chars : "");
    text_free(text);
    return value;
}

/* Such as "attention: matmul 8 of 64x64x32; kernel 512x64 exp; matmul 8 of 64x32x64". */
static json_t *name_operation(const struct step_time *time)
{
    struct text name = {0};
    size_t named = 0;
    for (const struct step *s = time->steps; s < time->steps + time->step_count; s++) {
        text_printf(&name, "%s", s == time->steps ? "" : s[-1].body_count ? ": " : "; ");
        if (named == MAX_NAMED_STEPS) {
            text_printf(&name, "and %td more", time->steps + time->step_count - s);
            break;
        }
        step_print(s, &name);
        named += s->body_count == 0;
    }
    return take_text(&name);
}

static json_t *name_nodes(const struct step_time *time)
{
    struct text nodes = {0};
    const char *previous = "";
    for (const struct step *s = time->steps; s < time->steps + time->step_count; s++) {
        if (s->body_count || !s->nodes || strcmp(s->nodes, previous) == 0)
            continue;
        text_printf(&nodes, "%s%s", *previous ? ", " : "", s->nodes);
        previous = s->nodes;
    }
    return take_text(&nodes);
}

static void add_step(void *self, const struct step_time *time)
{
    struct profile_job *job = self;
    const struct program *program = &job->profile.plan->program;
    if (!job->traffic && !(job->traffic = traffic_new(program))) {
        job->steps = append(job->steps, NULL);
        return;
    }
    const double runs = (double)time->runs;
    struct work work = {runs * time->us};
    for (const struct step *s = time->steps; s < time->steps + time->step_count; s = step_after(s))
        work.flops += runs * (double)time->units * step_flops(s);
    work.bytes = runs * traffic_bytes(job->traffic, time->steps, time->step_count, time->units);
    job->total.us += work.us;
    job->total.flops += work.flops;
    job->total.bytes += work.bytes;
    job->timed_units = time->units;

    json_t *step = json_pack(
        "{sI sI so so so sI}", "step", (json_int_t)(time->steps - program->steps), "step_count",
        (json_int_t)time->step_count, "operation", name_operation(time), "nodes", name_nodes(time),
        "kernel", text_of(time->kernel), "runs", (json_int_t)time->runs);
    const struct backend *backend = device_backend(job->profile.model->device);
    job->steps = append(job->steps, merge(step, describe_work(work, backend)));
}

static json_t *describe_run(const struct profile_job *job)
{
    const struct served_model *model = job->profile.model;
    const struct plan *plan = job->profile.plan;
    const struct backend *backend = device_backend(model->device);
    return json_pack(
        "{so so s{ss so sf sf} ss ss sI sI sI so}", "model", text_of(model->stats->name), "version",
        count_of(model->version), "device", "kind", backend->kind, "name", text_of(backend->name),
        "peak_flops", backend->peak_flops, "peak_bytes_per_second", backend->peak_bytes_per_s,
        "precision", precision_names[plan->precision], "batching",
        plan->batching == BATCH_ROWS ? "rows" : "requests", "units",
        (json_int_t)job->request.fit.units, "timed_units", (json_int_t)job->timed_units,
        "max_batch", (json_int_t)plan->max_units, "total", describe_work(job->total, backend));
}

/* NULL if memory has run out. */
static char *write_report(struct profile_job *job)
{
    size_t index;
    json_t *step;
    json_array_foreach (job->steps, index, step) {
        const double us = json_real_value(json_object_get(step, "us"));
        if (json_object_set_new(step, "time_share", share_of(us, job->total.us)) != 0)
            return NULL;
    }
    if (json_object_set(job->report, "steps", job->steps) != 0)
        return NULL;
    return json_dumps(job->report, JSON_COMPACT | JSON_REAL_PRECISION(12));
}

static void answer(struct task *task)
{
    struct profile_job *job = CONTAINER_OF(task, struct profile_job, task);
    gpud_error *err = &job->profile.error;
    char *json = err->status == GPUD_OK ? write_report(job) : NULL;
    if (json) {
        Gpud__Reply reply = reply_to(job->request.id, GPUD__REPLY__RESULT__NOT_SET);
        connection_reply(job->connection, &reply,
                         (struct attachment){json, strlen(json), .descriptor = -1});
    } else {
        if (err->status == GPUD_OK)
            error_format(err, GPUD_NO_MEMORY, "out of host memory");
        connection_refuse(job->connection, job->request.id, err);
    }
    json_decref(job->report);
    json_decref(job->steps);
    free(job->traffic);
    connection_free_frame(job->connection, job->frame);
    connection_end_job(job->connection, job->weight_bytes);
    request_free(&job->request);
    free(job);
}

/* On the device thread, while the model is still held. */
static void end_timing(struct task *task)
{
    struct profile_job *job = CONTAINER_OF(task, struct profile_job, task);
    if (job->profile.error.status == GPUD_OK)
        job->report = describe_run(job);
    task->run = answer;
    inbox_post(job->connection->server->inbox, task);
}

static gpud_status place_nothing(struct request *request, gpud_error *err)
{
    (void)request;
    (void)err;
    return GPUD_OK;
}

static void finish_call(struct request *request)
{
    profile_start(&CONTAINER_OF(request, struct profile_job, request)->profile, request);
}

gpud_status command_profile(struct connection *connection, const Gpud__Request *request,
                            struct frame *frame, gpud_error *err)
{
    static const struct request_ops ops = {place_nothing, finish_call};
    const Gpud__Infer *call = request->profile;
    if (call->n_outputs > 0)
        return error_set(err, GPUD_INVALID, "a Profile has no outputs, but %zu are wanted",
                         call->n_outputs);
    struct profile_job *job = malloc(sizeof *job);
    if (!job)
        return error_no_memory(err);
    *job = (struct profile_job){
        connection,
        .request = {&ops, .timeout_us = call->timeout_us, request->id, call->priority},
        .profile = {{add_step, job}, &job->task},
        .task.run = end_timing,
        .steps = json_array(),
    };
    infer_read_call(&job->request, connection, call, frame);
    job->frame = connection_keep_frame(connection, frame);
    job->weight_bytes = sizeof *job + job->request.allocated_bytes + frame->header.payload_bytes;
    connection_begin_job(connection, job->weight_bytes);
    request_submit(&job->request);
    return GPUD_OK;
}
