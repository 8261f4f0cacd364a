/* output.h: what the commands print, and how they end. */
#pragma once

#include <jansson.h>
#include <stdbool.h>
#include <stdio.h>

#include "common/error.h"
#include "common/text.h"

#define EXIT_USAGE 2

/* Prints a report, as JSON or by `print_text`, and releases it. NULL means that memory ran out.
 * `print_text` sees each control character in the report's strings as '?'. */
gpud_status output_report(json_t *report, bool json, void (*print_text)(const json_t *report),
                          gpud_error *err);

/* Prints one line that may hold names or cells, with '?' for each control character. */
void output_line(FILE *stream, const char *format, ...) PRINTF_LIKE(2, 3);

#define output_warning(...) output_line(stderr, "gpud-cli: warning: " __VA_ARGS__)

/* Prints the failure, if there is one, and returns the program's exit code. */
int output_finish(gpud_status status, gpud_error *err, bool json);
int output_usage_error(const gpud_error *err, bool json);

/* An object whose one field, "error", has the status and the message. */
json_t *output_error(const char *status, const char *message);

/* A report's fields. One that is missing gives "" or 0. */
const char *report_text(const json_t *object, const char *key);
double report_number(const json_t *object, const char *key);
struct label report_size(const json_t *object, const char *key);

/* Prints a line of the form "name    value". */
void output_field(const char *name, const char *format, ...) PRINTF_LIKE(2, 3);

/* Prints the inputs, outputs and batching of a model, given as in the daemon's report. */
void output_model(const json_t *model);

/* Print parts of the daemon's status report: its device and memory, and a table of its clients. */
void output_daemon(const json_t *report);
void output_clients(const json_t *report);
