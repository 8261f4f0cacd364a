/* infer.c: runs a model on files: in one call or, if its rows are independent, in many. */
#include "cli/commands/commands.h"

#include <inttypes.h>
#include <string.h>
#include <unistd.h>

#include "cli/commands/remote.h"
#include "cli/inputs.h"
#include "cli/progress.h"
#include "cli/results.h"

/* The size of one call's inputs and outputs. The first call also has few rows, since the size of
 * its outputs is not yet known. */
#define CALL_BYTES (8 * MIB)
#define MAX_FIRST_ROWS 1024

struct infer_job {
    struct remote_model remote;
    bool has_one_daemon; /* Each daemon numbers its own versions. */
    struct input_files files;
    struct results results;
    struct progress progress;
};

static bool have_rows(const gpud_tensor *tensors, size_t count, struct rows rows)
{
    for (size_t i = 0; rows.count >= 0 && i < count; i++) {
        if (tensors[i].rank == 0 || tensors[i].shape[0] != rows.count)
            return false;
    }
    return true;
}

/* Runs these rows and adds their outputs to the results. `*fits` becomes false, and nothing is
 * added, if the inputs or the outputs do not have a row for each. */
static gpud_status run_rows(struct infer_job *job, struct rows rows, bool *fits, gpud_error *err)
{
    gpud_model *model = job->remote.model;
    struct tensors inputs = {0};
    gpud_tensor outputs[MAX_PORTS] = {0};
    size_t count = gpud_model_output_count(model);
    for (size_t i = 0; i < count; i++)
        outputs[i].name = gpud_model_output(model, i)->name;
    gpud_call_options options = {.size = sizeof options, .version = &job->results.version};

    gpud_status status = inputs_take(&job->files, rows, &inputs, err);
    *fits = status == GPUD_OK && have_rows(inputs.items, inputs.count, rows);
    if (*fits)
        status = gpud_infer(model, inputs.items, inputs.count, outputs, count, &options, err);
    *fits = *fits && status == GPUD_OK && have_rows(outputs, count, rows);
    if (*fits)
        status = spools_extend(&job->results.outputs, outputs, count, err);

    for (size_t i = 0; i < count; i++)
        gpud_free(outputs[i].data);
    tensors_free(&inputs);
    return status;
}

/* A model whose inputs all have a batch of 1 takes rows as stacked calls. */
static bool takes_stacks(const struct signature *model)
{
    for (const struct port *p = model->inputs; p < model->inputs + model->input_count; p++) {
        if (p->shape.rank == 0 || p->shape.dims[0] != 1)
            return false;
    }
    return true;
}

static bool may_split(const struct infer_job *job)
{
    json_t *report = NULL;
    remote_report(job->remote.client, "models", &report, NULL);
    const json_t *model = remote_find_model(report, job->results.model);
    bool rows_first = json_is_true(json_object_get(model, "rows_first"));
    json_decref(report);
    return rows_first || takes_stacks(&job->remote.signature);
}

/* At least 2, since a table of one row could also be read as one example of another shape. */
static int64_t rows_per_call(size_t row_bytes)
{
    return max_i64((int64_t)(CALL_BYTES / max_size(row_bytes, 1)), 2);
}

/* The rest of the rows go to the version that answered the first. */
static gpud_status run_rest(struct infer_job *job, struct rows rows, int64_t total,
                            size_t row_bytes, gpud_error *err)
{
    const struct spools *outputs = &job->results.outputs;
    for (size_t i = 0; i < outputs->count; i++)
        row_bytes += outputs->items[i].store.bytes / (size_t)rows.count;
    gpud_model_options pinned = {.size = sizeof pinned,
                                 .version = job->has_one_daemon ? job->results.version : 0};
    gpud_status status =
        gpud_model_open(job->remote.client, job->results.model, &pinned, &job->remote.model, err);
    while (status == GPUD_OK && (rows.first += rows.count) < total) {
        job->progress.share_done = (double)rows.first / (double)total;
        rows.count = min_i64(rows_per_call(row_bytes), total - rows.first);
        bool fits;
        status = run_rows(job, rows, &fits, err);
        if (status == GPUD_OK && !fits)
            status = error_set(err, GPUD_INTERNAL, "the outputs do not have a row for each");
        if (status != GPUD_OK)
            error_prefix(err, "after the first %" PRId64 " rows", rows.first);
    }
    return status;
}

static gpud_status run(struct infer_job *job, gpud_error *err)
{
    size_t bytes;
    int64_t total = inputs_count_rows(&job->files, &bytes);
    size_t row_bytes = bytes / (size_t)max_i64(total, 1);
    struct rows first = {0, min_i64(rows_per_call(row_bytes), MAX_FIRST_ROWS)};
    bool splits = first.count < total && row_bytes > 0 && may_split(job);
    gpud_status status = splits ? inputs_check_rows(&job->files, total, &splits, err) : GPUD_OK;
    if (status == GPUD_OK && splits)
        status = run_rows(job, first, &splits, err);
    if (status != GPUD_OK)
        return status;
    return splits ? run_rest(job, first, total, row_bytes, err)
                  : run_rows(job, ALL_ROWS, &(bool){0}, err);
}

static gpud_status read_files(const struct invocation *call, struct infer_job *job, gpud_error *err)
{
    char *const *words = call->operands.words + 1;
    size_t count = call->operands.count - 1;
    /* Progress would overwrite what is being typed. */
    bool typed = false;
    for (size_t i = 0; i < count; i++)
        typed |= words[i][0] && strchr(words[i], '\0')[-1] == '-' && isatty(STDIN_FILENO);
    if (!typed)
        progress_begin(&job->progress, "Reading");
    struct table_options options = {call->columns, call->ids,
                                    (enum header_choice)call->header.index, call->empty_as_nan};
    gpud_status status =
        inputs_open(&job->remote.signature, words, count, &options, &job->files, err);
    job->results.table = job->files.with_ids;
    if (!typed)
        progress_end(&job->progress);
    if (status != GPUD_OK)
        return status;
    inputs_warn(&job->files);
    /* CSV keeps an id's bytes, whatever their encoding. */
    size_t line = job->files.with_ids ? job->files.with_ids->table.non_utf8_line : 0;
    if (line && call->json && !call->output)
        return error_set(
            err, GPUD_INVALID,
            "the id on line %zu is not UTF-8, so JSON cannot hold it; save the file as "
            "CSV UTF-8, or use --csv",
            line);
    return GPUD_OK;
}

gpud_status check_infer(struct invocation *call, gpud_error *err)
{
    const char *path = call->output;
    bool is_printed = !path || strcmp(path, "-") == 0;
    if (call->csv && call->json && is_printed)
        return error_set(err, GPUD_INVALID,
                         "--csv and --json would both print; save the CSV with -o");
    if (call->csv && !is_printed && file_is_named_numpy(path))
        return error_set(err, GPUD_INVALID, "--csv does not write %s", path);
    call->csv |= path ? file_is_named_csv(path) : call->ids && !call->json;
    if (call->csv && !path)
        call->output = "-";
    return GPUD_OK;
}

static gpud_status save(const struct invocation *call, const struct infer_job *job, gpud_error *err)
{
    if (call->csv)
        return results_save_csv(&job->results, call->output, err);
    if (call->ids)
        output_warning("the ids are not saved, since only CSV and --json hold them");
    return file_save(call->output, &job->results.outputs, err);
}

gpud_status command_infer(const struct invocation *call, gpud_error *err)
{
    struct infer_job job = {.has_one_daemon = !remote_list(call->server),
                            .results.model = call->operands.words[0]};
    gpud_status status = remote_open(call, &job.remote, err);
    if (status == GPUD_OK && call->output && !call->csv)
        status = file_check_name(call->output, gpud_model_output_count(job.remote.model), err);
    if (status == GPUD_OK)
        status = read_files(call, &job, err);
    progress_begin(&job.progress, "Running %s", job.results.model);
    if (status == GPUD_OK)
        status = run(&job, err);
    progress_end(&job.progress);
    job.results.source = job.remote.model;
    if (status == GPUD_OK && call->output)
        status = save(call, &job, err);
    if (status == GPUD_OK && !(call->output && strcmp(call->output, "-") == 0))
        status = results_print(&job.results, call->json, !call->output, err);

    spools_free(&job.results.outputs);
    inputs_close(&job.files);
    gpud_close(job.remote.client);
    return status;
}
