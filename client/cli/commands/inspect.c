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
#define MAX_OTHER_WORDS 11

gpud_status check_inspect(struct invocation *call, gpud_error *err)
{
    if (call->device.name && !call->plan && !call->after)
        return error_set(err, GPUD_INVALID, "--device needs --plan or --after");
    return GPUD_OK;
}

gpud_status command_inspect(const struct invocation *call, gpud_error *err)
{
    char path[PATH_MAX + sizeof PROGRAM] = {0};
    char *slash = readlink("/proc/self/exe", path, PATH_MAX) > 0 ? strrchr(path, '/') : NULL;
    memcpy(slash ? slash + 1 : path, PROGRAM, sizeof PROGRAM);

    const char **words = calloc(call->operands.count + MAX_OTHER_WORDS, sizeof *words);
    if (!words)
        return error_no_memory(err);
    size_t count = 0;
    words[count++] = PROGRAM;
    if (call->json)
        words[count++] = "--json";
    if (call->plan)
        words[count++] = "--plan";
    const char *const valued[][2] = {{"--precision", call->precision.name},
                                     {"--after", call->after},
                                     {"--device", call->device.name}};
    for (size_t i = 0; i < ARRAY_LEN(valued); i++) {
        if (valued[i][1]) {
            words[count++] = valued[i][0];
            words[count++] = valued[i][1];
        }
    }
    words[count++] = "--";
    memcpy(words + count, call->operands.words, call->operands.count * sizeof *words);
    execvp(path, (char *const *)words);

    error_format(err, GPUD_INTERNAL, "cannot run %s: %s", path, strerror(errno));
    free(words);
    return GPUD_INTERNAL;
}
