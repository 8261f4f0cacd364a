#include "common/log.h"

#include <stdarg.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/log_queue.h"
#include "common/text.h"

static atomic_int threshold = LOG_LEVEL_INFO;

void log_set_level(enum log_level level)
{
    threshold = (int)level;
}

enum log_level log_get_level(void)
{
    return (enum log_level)threshold;
}

/* A desktop's terminals inherit JOURNAL_STREAM, so it counts only if it names this process's
 * standard error. */
static bool writes_to_journal(void)
{
    const char *journal = getenv("JOURNAL_STREAM");
    struct stat info;
    if (!journal || fstat(STDERR_FILENO, &info) != 0)
        return false;
    char own[48];
    snprintf(own, sizeof own, "%ju:%ju", (uintmax_t)info.st_dev, (uintmax_t)info.st_ino);
    return strcmp(journal, own) == 0;
}

void log_line(enum log_level level, const char *format, ...)
{
    static const struct {
        const char *terminal, *journal;
    } prefixes[] = {
        [LOG_LEVEL_ERROR] = {"gpud: error: ", "<3>"},
        [LOG_LEVEL_WARNING] = {"gpud: warning: ", "<4>"},
        [LOG_LEVEL_INFO] = {"gpud: ", "<6>"},
        [LOG_LEVEL_DEBUG] = {"gpud: debug: ", "<7>"},
    };
    if ((int)level > threshold)
        return;

    char message[2048], line[MAX_LOG_LINE_BYTES];
    va_list args;
    va_start(args, format);
    vsnprintf(message, sizeof message, format, args);
    va_end(args);
    text_mend_for_terminal(message);
    snprintf(line, sizeof line, "%s%s\n",
             writes_to_journal() ? prefixes[level].journal : prefixes[level].terminal, message);
    log_queue_put(line);
}
