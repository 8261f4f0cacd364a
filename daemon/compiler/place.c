#include "compiler/place.h"

#include <stdlib.h>

#include "common/macros.h"
#include "ir/lifetimes.h"

/* Marks the kernels that neither read what their neighbours before them write, nor write what those
 * read. */
static bool mark_joins(struct program *program, struct lifetime *uses)
{
    size_t exit_start = program->step_count - program->exit_count, now = 1;
    bool *starts_anew = calloc(program->step_count + 1, sizeof(bool));
    for (size_t at = 0; starts_anew && at < program->step_count; at++) {
        struct step *step = &program->steps[at];
        starts_anew[at + 1 + step->body_count] |= step->kind != STEP_KERNEL;
        int reads[MAX_STEP_READS], writes[MAX_STORES];
        int read_count = step_reads(step, reads), write_count = step_writes(step, writes);
        bool joins = at > 0 && at != program->entry_count && at != exit_start &&
                     step->kind == STEP_KERNEL && step[-1].kind == STEP_KERNEL && !starts_anew[at];
        /* Here `first` is a buffer's latest write, and `last` its latest read. */
        for (int i = 0; i < read_count; i++)
            joins &= uses[reads[i]].first != now;
        for (int i = 0; i < write_count; i++)
            joins &= uses[writes[i]].last != now;
        step->joins_previous = joins;
        now = joins ? now : at + 1;
        for (int i = 0; i < read_count; i++)
            uses[reads[i]].last = now;
        for (int i = 0; i < write_count; i++)
            uses[writes[i]].first = now;
    }
    bool done = starts_anew != NULL;
    free(starts_anew);
    return done;
}

bool place(struct program *program)
{
    struct lifetime *lives = calloc(2 * program->buffer_count + 1, sizeof *lives);
    if (!lives || !mark_joins(program, lives + program->buffer_count)) {
        free(lives);
        return false;
    }
    lifetimes_find(program->steps, program->step_count, true, lives);
    for (size_t i = 0; i < program->buffer_count; i++) {
        if (program->buffers[i].storage == STORAGE_ARENA)
            lives[i].bytes = align_up(buffer_bytes(&program->buffers[i]), ARENA_ALIGNMENT);
    }
    program->arena_bytes = lifetimes_pack(lives, program->buffer_count);
    for (size_t i = 0; i < program->buffer_count; i++)
        program->buffers[i].offset = lives[i].offset;
    free(lives);
    return program->arena_bytes != SIZE_MAX;
}
