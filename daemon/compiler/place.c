#include "compiler/place.h"

#include <stdlib.h>
#include <string.h>

#include "common/macros.h"

#define MAX_TOWER_SIDE 19

/* Times are step numbers. Steps that run together have the number of their first. */
struct life {
    size_t written, last_used;
    const struct attention *attention; /* That its writer is part of. */
    bool is_written, is_placed;
};

/* The buffers that hold memory, by rising offset. */
struct occupied {
    int *buffers;
    size_t count;
};

static bool may_join(const struct program *program, size_t at, const struct life *lives, size_t now)
{
    const struct step *step = &program->steps[at];
    if (at == 0 || at == program->entry_count || at == program->step_count - program->exit_count ||
        step->kind != STEP_KERNEL || step[-1].kind != STEP_KERNEL)
        return false;
    int reads[MAX_STEP_READS];
    for (int i = step_reads(step, reads); i-- > 0;) {
        if (lives[reads[i]].is_written && lives[reads[i]].written == now)
            return false;
    }
    return true;
}

static void find_lives(struct program *program, struct life *lives)
{
    for (size_t at = 0, now = 0; at < program->step_count; at++) {
        struct step *step = &program->steps[at];
        step->joins_previous = may_join(program, at, lives, now);
        if (!step->joins_previous)
            now = at;
        const struct attention *attention = step->attention;
        int reads[MAX_STEP_READS];
        for (int i = step_reads(step, reads); i-- > 0;) {
            bool from_outside = attention && lives[reads[i]].attention != attention;
            size_t until = from_outside ? (size_t)(attention->last - program->steps) : now;
            lives[reads[i]].last_used = max_size(lives[reads[i]].last_used, until);
        }
        lives[step_writes(step)] = (struct life){now, now, attention, .is_written = true};
    }
}

static bool is_tower_layer(const struct program *program, const struct step *step)
{
    const struct conv *c = &step->conv;
    if (step->kind != STEP_CONV)
        return false;
    for (int axis = 1; axis < CONV_AXES; axis++) {
        if (c->filter_size[axis] != 3 || c->geometry.pads[axis] != 1 ||
            c->geometry.strides[axis] != 1 || c->geometry.dilations[axis] != 1 ||
            c->in_size[axis] > MAX_TOWER_SIDE)
            return false;
    }
    return conv_is_flat(c) && c->images == 1 && c->geometry.groups == 1 &&
           c->in_channels == c->out_channels && program->buffers[c->in].storage == STORAGE_ARENA &&
           program->buffers[c->filters].storage == STORAGE_WEIGHT;
}

static int tower_length(const struct program *program, size_t start, const struct life *lives)
{
    const struct step *first = &program->steps[start];
    if (!is_tower_layer(program, first) || first->conv.epilogue.addend != NO_BUFFER)
        return 0;
    int length = 0;
    size_t needed_until = 0;
    for (size_t at = start + 1; at < program->step_count && at - start < MAX_TOWER_LENGTH; at++) {
        const struct conv *c = &program->steps[at].conv, *before = &program->steps[at - 1].conv;
        if (!is_tower_layer(program, &program->steps[at]) || c->in != before->epilogue.out ||
            memcmp(c->in_size, before->in_size, sizeof c->in_size) != 0 ||
            (c->epilogue.addend != NO_BUFFER && c->epilogue.addend != before->in))
            break;
        needed_until = max_size(needed_until, lives[c->in].last_used);
        if (needed_until == at)
            length = (int)(at - start + 1);
    }
    return length;
}

static void find_towers(struct program *program, struct life *lives)
{
    for (size_t at = 0; at < program->step_count; at++) {
        struct step *step = &program->steps[at];
        step->tower_length = tower_length(program, at, lives);
        if (step->tower_length == 0)
            continue;
        at += (size_t)step->tower_length - 1;
        lives[step->conv.in].last_used = max_size(lives[step->conv.in].last_used, at);
    }
}

static size_t end_of(const struct buffer *buffer)
{
    return buffer->offset + align_up(buffer_bytes(buffer), ARENA_ALIGNMENT);
}

/* Puts the buffer in the first gap that holds it. */
static void occupy(struct program *program, struct occupied *o, int id)
{
    struct buffer *buffer = &program->buffers[id];
    size_t at = 0;
    for (; at < o->count && end_of(buffer) > program->buffers[o->buffers[at]].offset; at++)
        buffer->offset = end_of(&program->buffers[o->buffers[at]]);
    memmove(o->buffers + at + 1, o->buffers + at, (o->count++ - at) * sizeof(int));
    o->buffers[at] = id;
    program->arena_bytes = max_size(program->arena_bytes, end_of(buffer));
}

static void vacate(struct occupied *o, const struct life *lives, size_t now)
{
    size_t kept = 0;
    for (size_t i = 0; i < o->count; i++) {
        if (lives[o->buffers[i]].last_used >= now)
            o->buffers[kept++] = o->buffers[i];
    }
    o->count = kept;
}

bool place(struct program *program)
{
    struct life *lives = calloc(program->buffer_count + 1, sizeof *lives);
    struct occupied occupied = {calloc(program->buffer_count + 1, sizeof(int))};
    bool ok = lives && occupied.buffers;
    if (ok) {
        find_lives(program, lives);
        find_towers(program, lives);
    }
    for (size_t at = 0; ok && at < program->step_count; at++) {
        int id = step_writes(&program->steps[at]);
        if (!program->steps[at].joins_previous)
            vacate(&occupied, lives, at);
        if (program->buffers[id].storage == STORAGE_ARENA && !lives[id].is_placed)
            occupy(program, &occupied, id);
        lives[id].is_placed = true;
    }
    free(occupied.buffers);
    free(lives);
    return ok;
}
