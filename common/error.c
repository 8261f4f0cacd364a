#include "common/error.h"

#include <stdio.h>

void error_vformat(gpud_error *err, gpud_status status, const char *format, va_list args)
{
    if (!err)
        return;
    err->status = status;
    vsnprintf(err->message, sizeof err->message, format, args);
}

void error_format(gpud_error *err, gpud_status status, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    error_vformat(err, status, format, args);
    va_end(args);
}

void error_prefix(gpud_error *err, const char *format, ...)
{
    if (!err)
        return;
    gpud_error cause = *err;
    char context[256];
    va_list args;
    va_start(args, format);
    vsnprintf(context, sizeof context, format, args);
    va_end(args);
    error_format(err, cause.status, "%s: %s", context, cause.message);
}

const char *status_name(gpud_status status)
{
    static const char *const names[] = {
        [GPUD_OK] = "ok",
        [GPUD_INVALID] = "invalid",
        [GPUD_NOT_FOUND] = "not_found",
        [GPUD_UNSUPPORTED] = "unsupported",
        [GPUD_NO_MEMORY] = "no_memory",
        [GPUD_BUSY] = "busy",
        [GPUD_TIMEOUT] = "timeout",
        [GPUD_CANCELLED] = "cancelled",
        [GPUD_UNAVAILABLE] = "unavailable",
        [GPUD_DENIED] = "denied",
        [GPUD_INTERNAL] = "internal",
        [GPUD_LOST] = "lost",
    };
    return (size_t)status < ARRAY_LEN(names) ? names[status] : "unknown";
}
