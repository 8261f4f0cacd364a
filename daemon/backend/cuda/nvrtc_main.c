/* gpud-nvrtc: compiles one kernel for the daemon, as nvrtc_process.h describes. It holds nothing of
 * gpud's own, so a daemon may go on using it after an upgrade. */
#include <nvrtc.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "backend/cuda/nvrtc_process.h"

#define MAX_STRINGS 256

/* Calls come before compiles, but cannot starve them. */
#define NICENESS 5

struct request {
    const char *source, *options[MAX_STRINGS], *names[MAX_STRINGS], *texts[MAX_STRINGS];
    int option_count, header_count;
};

static const char *next_string(const char **at)
{
    const char *text = *at;
    *at += strlen(text) + 1;
    return text;
}

static bool read_request(struct request *r)
{
    struct stat file;
    const char *at = fstat(STDIN_FILENO, &file) == 0
                         ? mmap(NULL, (size_t)file.st_size, PROT_READ, MAP_PRIVATE, STDIN_FILENO, 0)
                         : MAP_FAILED;
    if (at == MAP_FAILED || at[file.st_size - 1] != '\0')
        return false;
    const char *end = at + file.st_size;
    r->source = next_string(&at);
    while (at < end && *at && r->option_count < MAX_STRINGS)
        r->options[r->option_count++] = next_string(&at);
    for (at++; at < end && r->header_count < MAX_STRINGS; r->header_count++) {
        r->names[r->header_count] = next_string(&at);
        r->texts[r->header_count] = at < end ? next_string(&at) : "";
    }
    return at == end;
}

int main(void)
{
    static struct request r;
    if (!read_request(&r)) {
        fputs("gpud-nvrtc: only gpud runs this program\n", stderr);
        return 2;
    }
    setpriority(PRIO_PROCESS, 0, getpriority(PRIO_PROCESS, 0) + NICENESS);
    nvrtcProgram program = NULL;
    nvrtcResult result =
        nvrtcCreateProgram(&program, r.source, "plan.cu", r.header_count, r.texts, r.names);
    if (result == NVRTC_SUCCESS)
        result = nvrtcCompileProgram(program, r.option_count, r.options);

    const bool has_failed = result != NVRTC_SUCCESS;
    size_t bytes = 0;
    (has_failed ? nvrtcGetProgramLogSize : nvrtcGetCUBINSize)(program, &bytes);
    char *data = malloc(bytes + 1);
    if (!data)
        return 1;
    const bool has_data = bytes > 1 && (has_failed ? nvrtcGetProgramLog
                                                   : nvrtcGetCUBIN)(program, data) == NVRTC_SUCCESS;
    const char *reason = nvrtcGetErrorString(result);
    const struct nvrtc_reply reply = {has_failed || !has_data, has_data ? bytes : strlen(reason)};
    fwrite(&reply, sizeof reply, 1, stdout);
    fwrite(has_data ? data : reason, reply.bytes, 1, stdout);
    /* Taking the compiler down would only cost time. */
    _exit(fflush(stdout) != 0);
}
