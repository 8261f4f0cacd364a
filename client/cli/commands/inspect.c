/* inspect.c: hands over to gpud-inspect. That program holds the engine, so that the other commands
 * start without loading OpenBLAS.
 */
#include "cli/commands/commands.h"

#include <errno.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define PROGRAM "gpud-inspect"

gpud_status command_inspect(const struct invocation *call, gpud_error *err)
{
    char path[PATH_MAX + sizeof PROGRAM] = {0};
    char *slash = readlink("/proc/self/exe", path, PATH_MAX) > 0 ? strrchr(path, '/') : NULL;
    memcpy(slash ? slash + 1 : path, PROGRAM, sizeof PROGRAM);

    const char **words = calloc(call->operands.count + 6, sizeof *words);
    if (!words)
        return error_no_memory(err);
    size_t count = 0;
    words[count++] = PROGRAM;
    if (call->json)
        words[count++] = "--json";
    if (call->precision.name) {
        words[count++] = "--precision";
        words[count++] = call->precision.name;
    }
    words[count++] = "--";
    memcpy(words + count, call->operands.words, call->operands.count * sizeof *words);
    execvp(path, (char *const *)words);

    error_format(err, GPUD_INTERNAL, "cannot run %s: %s", path, strerror(errno));
    free(words);
    return GPUD_INTERNAL;
}
