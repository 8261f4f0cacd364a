/* gpud-cli: reads the command line, and runs a command or prints its help. */
#include <signal.h>
#include <stdio.h>
#include <string.h>

#include "cli/callers.h"
#include "cli/commands/commands.h"
#include "cli/files/layout.h"
#include "cli/plan_device.h"
#include "common/choices.h"
#include "common/suggest.h"

enum option {
    OUTPUT,
    CSV,
    COLUMNS,
    ID,
    HEADER,
    EMPTY_AS_NAN,
    THREADS,
    ROWS,
    SECONDS,
    PRECISION,
    MAX_BATCH,
    BATCH_DELAY,
    PRIORITY,
    KEEP_VERSIONS,
    WARM_UP,
    RESULT_CACHE,
    REPRODUCIBLE,
    NO_PERSIST,
    PLAN,
    AFTER,
    DEVICE,
    TIMEOUT,
    SERVER,
    JSON,
    HELP,
    VERSION
};

#define BIT(option) (1U << (option))
#define COMMON_OPTIONS (BIT(SERVER) | BIT(JSON) | BIT(HELP) | BIT(VERSION))
#define LOAD_OPTIONS                                                                           \
    (BIT(PRECISION) | BIT(MAX_BATCH) | BIT(BATCH_DELAY) | BIT(PRIORITY) | BIT(KEEP_VERSIONS) | \
     BIT(WARM_UP) | BIT(RESULT_CACHE) | BIT(REPRODUCIBLE) | BIT(NO_PERSIST) | BIT(TIMEOUT))
#define TABLE_OPTIONS (BIT(CSV) | BIT(COLUMNS) | BIT(ID) | BIT(HEADER) | BIT(EMPTY_AS_NAN))
#define MANY SIZE_MAX
#define AT(field) offsetof(struct invocation, field)

static const char *const header_names[HEADER_CHOICE_COUNT] = {
    [HEADER_AUTO] = "auto", [HEADER_YES] = "yes", [HEADER_NO] = "no"};

static const struct option_def options[] = {
    [OUTPUT] = {"--output", OPTION_TEXT, AT(output), 0, "-o", "FILE",
                "save the outputs as .npz, .npy or .csv; - is standard output"},
    [CSV] = {"--csv", OPTION_FLAG, AT(csv), 0, NULL, NULL, "print the outputs as a CSV table"},
    [COLUMNS] = {"--columns", OPTION_TEXT, AT(columns), 0, NULL, "A,B,FIRST:LAST",
                 "the CSV columns for the model, by name or position"},
    [ID] = {"--id", OPTION_TEXT, AT(ids), 0, NULL, "A[,B]...",
            "CSV columns to copy to the outputs, as text"},
    [HEADER] = {"--header", OPTION_CHOICE, AT(header), HEADER_CHOICE_COUNT, NULL, "yes|no|auto",
                "whether a CSV file has a header", header_names},
    [EMPTY_AS_NAN] = {"--empty-as-nan", OPTION_FLAG, AT(empty_as_nan), 0, NULL, NULL,
                      "read empty CSV cells, NA and null as NaN"},
    [THREADS] = {"--threads", OPTION_COUNTS, AT(threads), MAX_CALLERS, NULL, "N[,N]...",
                 "callers at once, or several counts to try (default: 1)"},
    [ROWS] = {"--rows", OPTION_COUNT, AT(rows), INT32_MAX, NULL, "N",
              "rows of random input in each call (default: 1)"},
    [SECONDS] = {"--seconds", OPTION_DECIMAL, AT(seconds), 86400, NULL, "S", "how long to measure"},
    [PRECISION] = {"--precision", OPTION_CHOICE, AT(precision), PRECISION_COUNT, NULL, "P",
                   "fp32, tf32, fp16 or bf16", precision_names},
    [MAX_BATCH] = {"--max-batch", OPTION_COUNT, AT(max_batch), INT32_MAX, NULL, "N",
                   "the most rows, or requests, in one batch"},
    [BATCH_DELAY] = {"--batch-delay", OPTION_DURATION, AT(batch_delay_us), INT32_MAX, NULL, "TIME",
                     "how long a batch may wait for more calls, such as 200us"},
    [PRIORITY] = {"--priority", OPTION_CHOICE, AT(priority), PRIORITY_COUNT, NULL, "P",
                  "low, normal or high, for the calls that choose none", priority_names},
    [KEEP_VERSIONS] = {"--keep-versions", OPTION_COUNT, AT(keep_versions), INT32_MAX, NULL, "N",
                       "how many of the newest versions serve"},
    [WARM_UP] = {"--warm-up", OPTION_TEXT, AT(warm_up), 0, NULL, "SHAPES",
                 "calls to compile for now, such as 'ids=1x64, ids=1x128'"},
    [RESULT_CACHE] = {"--result-cache", OPTION_SIZE, AT(result_cache_bytes), 0, NULL, "SIZE",
                      "host memory for recent answers, such as 256M"},
    [REPRODUCIBLE] = {"--reproducible", OPTION_FLAG, AT(reproducible), 0, NULL, NULL,
                      "give the same bits in any batch"},
    [NO_PERSIST] = {"--no-persist", OPTION_FLAG, AT(no_persist), 0, NULL, NULL,
                    "be quicker, but lose this version at a restart"},
    [PLAN] = {"--plan", OPTION_FLAG, AT(plan), 0, NULL, NULL, "show the compiled steps"},
    [AFTER] = {"--after", OPTION_TEXT, AT(after), 0, NULL, "PASS",
               "show the graph after a pass, such as lower or precision"},
    [DEVICE] = {"--device", OPTION_CHOICE, AT(device), PLAN_DEVICE_COUNT, NULL, "cuda|cpu",
                "what those two compile for (default: cuda)", plan_device_names},
    [TIMEOUT] = {"--timeout", OPTION_DECIMAL, AT(timeout_s), 86400, NULL, "S",
                 "wait for each answer (default: 60; 600 to load or unload)"},
    [SERVER] = {"--server", OPTION_TEXT, AT(server), 0, NULL, "PATH|HOST:PORT",
                "the daemon (default: $GPUD_SERVER, yours, the system's)"},
    [JSON] = {"--json", OPTION_FLAG, AT(json), 0, NULL, NULL, "print results and errors as JSON"},
    [HELP] = {"--help", OPTION_FLAG, AT(help), 0, "-h", NULL, "show help"},
    [VERSION] = {"--version", OPTION_FLAG, AT(version), 0, NULL, NULL, "show the release"},
};

static const struct command {
    const char *name;
    gpud_status (*run)(const struct invocation *call, gpud_error *err);
    const char *operands;
    size_t least_operands, most_operands;
    unsigned options;
    const char *summary, *details, *examples;
    gpud_status (*check)(struct invocation *call, gpud_error *err); /* May be NULL. */
} commands[] = {
    {"infer", command_infer, "MODEL [NAME=]FILE...", 1, MANY,
     BIT(OUTPUT) | TABLE_OPTIONS | BIT(TIMEOUT), "Run a model on files",
     "A FILE is .npy, .npz, JSON or CSV, and - is standard input. Tensors with no name go to\n"
     "the model's inputs in order. Numbers are converted to the model's type, and a missing\n"
     "batch axis is added.\n",
     "  gpud-cli infer digits images.csv\n"
     "  gpud-cli infer policy obs=obs.npy mask=mask.npy -o actions.npz\n"
     "  gpud-cli infer churn customers.csv --id customer --columns age,income -o scores.csv\n"
     "  echo '[0.5, 1.5]' | gpud-cli infer surrogate - --json\n",
     check_infer},
    {"models", command_models, "", 0, 0, 0, "List the daemon's models",
     "Shows each model's inputs, outputs, batching and use, or why it failed to load.\n",
     "  gpud-cli models\n"
     "  gpud-cli models --json | jq -r '.models[].name'\n"},
    {"status", command_status, "", 0, 0, 0, "Show the daemon's device, memory and work",
     "Exits with 0 only if the daemon answers.\n",
     "  gpud-cli status\n"
     "  gpud-cli --server gpu-host:7400 status --json\n"},
    {"top", command_top, "", 0, 0, BIT(SECONDS),
     "Watch models, clients, batches, latency and memory",
     "On a terminal, it shows each second's work until Ctrl-C. Otherwise, and with --json, it\n"
     "measures once.\n",
     "  gpud-cli top\n"
     "  gpud-cli top --seconds 10 --json\n"},
    {"load", command_load, "NAME FILE.onnx", 2, 2, LOAD_OPTIONS,
     "Make a file the newest version of a model",
     "Returns once that version serves. If it fails, the old one goes on. A setting that is\n"
     "left out comes from the daemon's configuration. A list of servers all get the file.\n",
     "  gpud-cli load digits digits.onnx\n"
     "  gpud-cli load policy new.onnx --precision fp16 --max-batch 512\n"
     "  gpud-cli --server gpu1:7400,gpu2:7400 load policy new.onnx\n"},
    {"unload", command_unload, "NAME [VERSION]", 1, 2, BIT(TIMEOUT),
     "Drop a model, or one version of it",
     "Returns once its running calls have ended and its memory is free.\n",
     "  gpud-cli unload digits\n"
     "  gpud-cli unload policy 7\n",
     check_unload},
    {"bench", command_bench, "MODEL [[NAME=]FILE...]", 1, MANY,
     BIT(THREADS) | BIT(ROWS) | BIT(SECONDS) | BIT(TIMEOUT), "Measure a model's rate and latency",
     "Each thread makes one blocking call after another, on random inputs or on the files.\n"
     "It measures for 3 seconds by default, for each count of threads.\n",
     "  gpud-cli bench digits --threads 64\n"
     "  gpud-cli bench digits --threads 1,4,16,64,256\n"
     "  gpud-cli bench digits --rows 1024 --seconds 10\n",
     check_bench},
    {"profile", command_profile, "MODEL [[NAME=]FILE...]", 1, MANY, BIT(ROWS) | BIT(TIMEOUT),
     "Time each step of a model on the daemon's device",
     "Shows each step's nodes, kernel and time, and its share of the GPU's peak arithmetic and\n"
     "bandwidth. The inputs choose the plan and the batch's size. It needs the right to load.\n",
     "  gpud-cli profile digits --rows 256\n"
     "  gpud-cli profile bert ids=ids.npy mask=mask.npy --json\n",
     check_bench},
    {"inspect", command_inspect, "FILE.onnx [[NAME=]FILE...]", 1, MANY,
     BIT(PRECISION) | BIT(PLAN) | BIT(AFTER) | BIT(DEVICE), "Show what gpud makes of an ONNX file",
     "Needs no daemon. Shows inputs, outputs, memory, batching and every unsupported node.\n"
     "Files give it real inputs to work with, in place of random ones. --precision compares\n"
     "that precision's results with those of fp32; with --plan or --after, it compiles for it.\n",
     "  gpud-cli inspect model.onnx\n"
     "  gpud-cli inspect model.onnx --precision fp16 inputs.npz\n"
     "  gpud-cli inspect model.onnx --precision fp16 --plan\n",
     check_inspect},
};

static void print_overview(void)
{
    puts("Usage: gpud-cli [OPTION]... COMMAND [ARGUMENT]...\n\nCommands:");
    for (size_t i = 0; i < ARRAY_LEN(commands); i++)
        printf("  %-9s %s\n", commands[i].name, commands[i].summary);
    puts("\nOptions:");
    options_print(options, ARRAY_LEN(options), COMMON_OPTIONS);
    puts("\nExamples:");
    for (size_t i = 0; i < ARRAY_LEN(commands); i++)
        printf("%.*s\n", (int)strcspn(commands[i].examples, "\n"), commands[i].examples);
    puts("\n'gpud-cli help COMMAND' says more about a command.");
}

static void print_help(const struct command *command)
{
    printf("Usage: gpud-cli %s [OPTION]... %s\n\n%s.\n%s\nOptions:\n", command->name,
           command->operands, command->summary, command->details);
    options_print(options, ARRAY_LEN(options), command->options | COMMON_OPTIONS);
    printf("\nExamples:\n%s", command->examples);
}

static const char *take_operand(struct operands *operands)
{
    if (operands->count == 0)
        return NULL;
    operands->count--;
    return *operands->words++;
}

static gpud_status find_command(const char *name, const struct command **command, gpud_error *err)
{
    struct suggestion nearest = {.typed = name};
    for (*command = commands; *command < commands + ARRAY_LEN(commands); ++*command) {
        if (strcmp(name, (*command)->name) == 0)
            return GPUD_OK;
        suggestion_offer(&nearest, (*command)->name);
    }
    if (suggestion_is_close(&nearest))
        return error_set(err, GPUD_INVALID, "unknown command '%s'; did you mean '%s'?", name,
                         nearest.best);
    return error_set(err, GPUD_INVALID, "unknown command '%s'; 'gpud-cli help' lists them", name);
}

static gpud_status check_usage(const struct command *command, const struct operands *operands,
                               unsigned given, gpud_error *err)
{
    unsigned foreign = given & ~(command->options | COMMON_OPTIONS);
    if (foreign)
        return error_set(err, GPUD_INVALID, "%s has no option %s; see 'gpud-cli help %s'",
                         command->name, options[__builtin_ctz(foreign)].name, command->name);
    if (operands->count < command->least_operands)
        return error_set(err, GPUD_INVALID, "%s needs %s; see 'gpud-cli help %s'", command->name,
                         command->operands, command->name);
    if (operands->count > command->most_operands)
        return error_set(err, GPUD_INVALID, "%s takes %s, so '%s' is one too many", command->name,
                         *command->operands ? command->operands : "no arguments",
                         operands->words[command->most_operands]);
    return GPUD_OK;
}

/* `*command` stays NULL if none is named. */
static gpud_status parse(struct invocation *call, const struct command **command, gpud_error *err)
{
    unsigned given;
    gpud_status status =
        options_parse(options, ARRAY_LEN(options), call, &call->operands, &given, err);
    const char *name = take_operand(&call->operands);
    if (name && strcmp(name, "help") == 0) {
        call->help = true;
        name = take_operand(&call->operands);
    }
    if (status != GPUD_OK || !name)
        return status;
    status = find_command(name, command, err);
    if (status != GPUD_OK || call->help || call->version)
        return status;
    status = check_usage(*command, &call->operands, given, err);
    return status == GPUD_OK && (*command)->check ? (*command)->check(call, err) : status;
}

int main(int argc, char **argv)
{
    struct invocation call = {.operands = {(size_t)argc - 1, argv + 1}};
    const struct command *command = NULL;
    gpud_error err;
    if (parse(&call, &command, &err) != GPUD_OK)
        return output_usage_error(&err, call.json);

    signal(SIGXFSZ, SIG_IGN); /* A file that is too large is then an ordinary failure. */
    gpud_status status = GPUD_OK;
    if (call.version)
        puts("gpud-cli " GPUD_VERSION);
    else if (!command)
        print_overview();
    else if (call.help)
        print_help(command);
    else
        status = command->run(&call, &err);
    if (!command && !call.help && !call.version)
        return EXIT_USAGE;
    return output_finish(status, &err, call.json);
}
