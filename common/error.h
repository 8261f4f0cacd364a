/* error.h: a failure is a status for programs and a message for people.
 *
 * The caller supplies `err`, so reporting allocates nothing. It may be NULL.
 */
#pragma once

#include <stdarg.h>

#include "common/macros.h"
#include "gpud/gpud.h"

void error_format(gpud_error *err, gpud_status status, const char *format, ...) PRINTF_LIKE(3, 4);
void error_vformat(gpud_error *err, gpud_status status, const char *format, va_list args)
    PRINTF_LIKE(3, 0);

/* Fills `err` and yields `status`. A macro, so that static analysis sees the value. */
#define error_set(err, status, ...) (error_format(err, status, __VA_ARGS__), (gpud_status)(status))
#define error_no_memory(err) error_set(err, GPUD_NO_MEMORY, "out of host memory")

/* Puts "context: " before the message. */
void error_prefix(gpud_error *err, const char *format, ...) PRINTF_LIKE(2, 3);

const char *status_name(gpud_status status);
