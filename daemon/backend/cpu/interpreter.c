/* Runs a kernel a tile of iterations at a time, one instruction over the whole tile.
 *
 * The rows of all units form one table, and a tile is a rectangle of it, in one of three shapes:
 * several whole rows; a piece of one long row; or one column of many rows, which suits pooling and
 * reductions over an outer axis. Where a tile is narrower than a row, each reduction is a pass of
 * its own along the rows, and recomputes the values that it needs.
 */
#include <math.h>
#include <string.h>

#include "backend/cpu/steps.h"
#include "backend/cpu/walk.h"
#include "common/splitmix.h"

#define TILE_ITERATIONS 1024
/* A row up to this long gets a tile of its own length, so that nothing is computed twice. */
#define MAX_WHOLE_ROW 4096
#define TILE_ALIGNMENT 64
#define SPARE_TILES 3

/* A row shorter than this does not fill the vector registers. */
#define SHORT_ROW 16

/* A transposing kernel visits this many iterations of this many lines before it moves
 * along them. */
#define PATCH_ITERATIONS 64
#define PATCH_LINES 128

/* Puts the unit above the 32 bits of a random draw's index. */
#define RANDOM_UNIT_STRIDE (INT64_C(1) << 32)

/* An instruction's state. */
struct slot {
    const void *registers; /* Its values for the tile: `own`, or a buffer's memory. */
    void *own;
    bool per_row; /* It has one element for each row. */
    bool ready, needed;
    bool is_overwritten; /* It loads what the kernel also stores, so it needs its own copy. */
    bool is_narrowed;    /* It loads float16 that may have overflowed. */

    char *memory;
    bool splits; /* `rows` and `along` are valid. */
    struct walk iterations, rows, along;
};

struct machine {
    const struct kernel *kernel;
    const struct launch *launch;
    uint32_t overflow_fault;
    struct slot *slots;
    void *spares[SPARE_TILES];
    int64_t tile_iterations;
    bool by_column;
    int64_t row, rows, column, columns; /* The tile. */
    int64_t max_columns;
};

static int64_t tile_iterations(const struct kernel *kernel, int64_t units)
{
    if (kernel->row_length > TILE_ITERATIONS && kernel->row_length <= MAX_WHOLE_ROW)
        return kernel->row_length;
    return min_i64(TILE_ITERATIONS, kernel->iterations * min_i64(units, TILE_ITERATIONS));
}

static size_t tile_bytes(const struct kernel *kernel, int64_t units)
{
    return align_up((size_t)tile_iterations(kernel, units) * MAX_REGISTER_BYTES, TILE_ALIGNMENT);
}

size_t kernel_scratch_bytes(const struct kernel *kernel, int64_t units)
{
    size_t count = (size_t)kernel->instruction_count;
    return (count + SPARE_TILES) * tile_bytes(kernel, units) + count * sizeof(struct slot);
}

static bool has_access(const struct instruction *in)
{
    return in->kind != OP_LITERAL && in->kind != OP_MAP && in->kind != OP_REDUCE;
}

static int64_t element_count(const struct machine *m, const struct slot *slot)
{
    return slot->per_row ? m->rows : m->rows * m->columns;
}

/* ---- Accesses ---- */

static void start_cursor(const struct machine *m, const struct slot *slot, struct cursor *cursor)
{
    if (slot->per_row || m->by_column) {
        cursor_start(cursor, &slot->rows, m->row, m->rows);
        if (!slot->per_row)
            walk_add_sums(&slot->along, m->column, cursor->sums);
    } else {
        cursor_start(cursor, &slot->iterations, m->row * m->kernel->row_length + m->column,
                     m->rows * m->columns);
    }
}

static void load(const struct machine *m, gpud_dtype dtype, struct slot *slot)
{
    struct cursor cursor;
    start_cursor(m, slot, &cursor);
    for (char *to = slot->own; cursor.left > 0;) {
        struct block block;
        bool holds = cursor_next(&cursor, &block);
        if (holds && block.stride == 1 && block.count == element_count(m, slot) &&
            !slot->is_overwritten) {
            slot->registers = registers_view(dtype, slot->memory, block.index, block.count, to);
            return;
        }
        int64_t bytes = block.count * block.repeats * register_element_bytes(dtype);
        if (holds)
            registers_load(dtype, slot->memory, block, to);
        else
            memset(to, 0, (size_t)bytes);
        to += bytes;
    }
}

static void store(const struct machine *m, gpud_dtype dtype, const struct slot *slot,
                  const char *registers)
{
    struct cursor cursor;
    start_cursor(m, slot, &cursor);
    while (cursor.left > 0) {
        struct block block;
        cursor_next(&cursor, &block);
        registers_store(dtype, slot->memory, block, registers);
        registers += block.count * block.repeats * register_element_bytes(dtype);
    }
}

/* Writes each iteration's index, and whether its guards hold. */
VECTORISED static void locate(const struct machine *m, const struct slot *slot,
                              int64_t *restrict indices, int64_t *restrict holds)
{
    struct cursor cursor;
    start_cursor(m, slot, &cursor);
    while (cursor.left > 0) {
        struct block next;
        const bool all_hold = cursor_next(&cursor, &next);
        const struct block block = next;
        for (int64_t r = 0; r < block.repeats; r++) {
            for (int64_t i = 0; i < block.count; i++) {
                *indices++ = block.index + r * block.repeat_stride + i * block.stride;
                *holds++ = all_hold;
            }
        }
    }
}

/* ---- Instructions ---- */

/* An operand's values with as many registers as `user` has. */
static const void *operand(const struct machine *m, int index, const struct slot *user, void *spare)
{
    const struct slot *slot = &m->slots[index];
    const struct instruction *in = &m->kernel->instructions[index];
    if (!slot->per_row || user->per_row || m->columns == 1 || in->kind == OP_LITERAL)
        return slot->registers;
    registers_spread(in->dtype, slot->registers, m->rows, m->columns, spare);
    return spare;
}

static void report_fault(const struct machine *m, const struct slot *slot, int64_t element,
                         uint32_t fault)
{
    int64_t row = m->row + (slot->per_row ? element : element / m->columns);
    uint32_t *at = &m->launch->faults[row * m->kernel->row_length / m->kernel->iterations];
    /* An overflow outranks the bad indices that it may have caused. */
    if (!m->overflow_fault || *at != m->overflow_fault)
        *at = fault;
}

static void check_range(const struct machine *m, const struct slot *slot)
{
    const float *values = slot->registers;
    for (int64_t i = 0, count = element_count(m, slot); i < count; i++) {
        if (!isfinite(values[i]))
            report_fault(m, slot, i, m->overflow_fault);
    }
}

static void gather(const struct machine *m, const struct instruction *in, struct slot *slot)
{
    int64_t *indices = m->spares[0], *holds = m->spares[1];
    const int64_t *choices = operand(m, in->operands[0], slot, m->spares[2]);
    const int64_t size = in->gather.size, stride = in->gather.stride,
                  count = element_count(m, slot);
    locate(m, slot, indices, holds);
    for (int64_t i = 0; i < count; i++) {
        int64_t choice = choices[i] < 0 ? choices[i] + size : choices[i];
        bool in_range = (uint64_t)choice < (uint64_t)size;
        if (holds[i] && !in_range && in->gather.fault != 0)
            report_fault(m, slot, i, in->gather.fault);
        indices[i] = holds[i] && in_range ? indices[i] + choice * stride : -1;
    }
    registers_gather(in->dtype, slot->memory, indices, count, slot->own);
}

static void draw(const struct machine *m, const struct instruction *in, struct slot *slot)
{
    const uint64_t *unit_seeds = m->launch->unit_seeds;
    int64_t *indices = m->spares[0];
    float *out = slot->own;
    locate(m, slot, indices, m->spares[1]);
    for (int64_t i = 0, count = element_count(m, slot); i < count; i++) {
        int64_t index = unit_seeds ? indices[i] % RANDOM_UNIT_STRIDE : indices[i];
        uint64_t seed = unit_seeds ? unit_seeds[indices[i] / RANDOM_UNIT_STRIDE] : m->launch->seed;
        uint64_t key =
            splitmix(splitmix(seed + SPLITMIX_STEP) + (uint64_t)in->draw * SPLITMIX_STEP);
        uint64_t bits = splitmix(splitmix((uint64_t)index * SPLITMIX_STEP + key) ^ key);
        out[i] = ((float)(bits >> 41) + 0.5F) * 0x1p-23F; /* Exact, so never 0 or 1. */
    }
}

static void map(const struct machine *m, const struct instruction *in, struct slot *slot)
{
    const void *operands[3] = {0};
    int count = instruction_operand_count(in);
    for (int i = 0; i < count; i++)
        operands[i] = operand(m, in->operands[i], slot, m->spares[i]);
    gpud_dtype dtype = m->kernel->instructions[in->operands[count - 1]].dtype;
    if (in->op == MAP_CAST)
        registers_cast(dtype, operands[0], element_count(m, slot), in->dtype, slot->own);
    else
        registers_map(in->op, dtype, operands, element_count(m, slot), slot->own);
}

static void execute(const struct machine *m, int index)
{
    const struct instruction *in = &m->kernel->instructions[index];
    struct slot *slot = &m->slots[index];
    slot->registers = slot->own;
    switch (in->kind) {
    case OP_INDEX:
        locate(m, slot, slot->own, m->spares[0]);
        break;
    case OP_GUARD:
        locate(m, slot, m->spares[0], slot->own);
        break;
    case OP_LOAD:
        load(m, in->dtype, slot);
        break;
    case OP_GATHER:
        gather(m, in, slot);
        break;
    case OP_RANDOM:
        draw(m, in, slot);
        break;
    case OP_MAP:
        map(m, in, slot);
        break;
    case OP_LITERAL: /* Filled once, by set_up(). */
    case OP_REDUCE:  /* A pass of its own. */
    case OP_STORE:   /* Likewise. */
        break;
    }
    if (slot->is_narrowed)
        check_range(m, slot);
}

/* ---- Passes along the rows ---- */

/* Marks the instructions that must run, for each tile of a pass, to give `result`. */
static void mark_needed(const struct machine *m, int result)
{
    for (int i = 0; i <= result; i++)
        m->slots[i].needed = i == result && !m->slots[i].ready;
    for (int i = result; i >= 0; i--) {
        const struct instruction *in = &m->kernel->instructions[i];
        for (int j = 0; m->slots[i].needed && j < instruction_operand_count(in); j++)
            m->slots[in->operands[j]].needed = !m->slots[in->operands[j]].ready;
    }
}

/* Moves the tile to `column`, and computes `result` there. */
static void evaluate(struct machine *m, int result, int64_t column)
{
    m->column = column;
    m->columns = min_i64(m->max_columns, m->kernel->row_length - column);
    if (column == 0)
        mark_needed(m, result);
    for (int i = 0; i <= result; i++) {
        struct slot *slot = &m->slots[i];
        if (slot->needed && !slot->ready) {
            execute(m, i);
            slot->ready = slot->per_row || m->columns == m->kernel->row_length;
        }
    }
}

static void reduce(struct machine *m, const struct instruction *in, struct slot *slot)
{
    static const struct slot per_iteration = {0};
    const gpud_dtype wide = total_dtype(in->dtype);
    void *totals = slot->own, *part = m->spares[1];
    for (int64_t column = 0; column < m->kernel->row_length; column += m->max_columns) {
        evaluate(m, in->operands[0], column);
        const void *registers = operand(m, in->operands[0], &per_iteration, m->spares[0]);
        void *to = column == 0 ? totals : part;
        if (m->columns == 1)
            registers_cast(in->dtype, registers, m->rows, wide, to);
        else
            registers_reduce(in->op, in->dtype, registers, m->rows, m->columns, to);
        if (column > 0)
            registers_map(in->op, wide, (const void *[3]){totals, part}, m->rows, totals);
    }
    if (wide != in->dtype) {
        registers_cast(wide, totals, m->rows, GPUD_FLOAT32, part);
        memcpy(totals, part, (size_t)m->rows * sizeof(float));
    }
    slot->ready = true;
}

static void run_rows(struct machine *m)
{
    const struct kernel *kernel = m->kernel;
    const int first_store = kernel_first_store(kernel);
    for (int i = 0; i < first_store; i++) {
        m->slots[i].ready = kernel->instructions[i].kind == OP_LITERAL;
        if (kernel->instructions[i].kind == OP_REDUCE)
            reduce(m, &kernel->instructions[i], &m->slots[i]);
    }
    /* Without rows, all is computed before anything is stored, as an update in place needs. */
    for (int i = first_store; kernel->row_length == 1 && i < kernel->instruction_count; i++)
        evaluate(m, kernel->instructions[i].operands[0], 0);
    for (int i = first_store; i < kernel->instruction_count; i++) {
        const struct instruction *in = &kernel->instructions[i];
        const struct slot *out = &m->slots[i];
        const int64_t width = out->per_row ? 1 : kernel->row_length;
        for (int64_t column = 0; column < width; column += m->max_columns) {
            if (kernel->row_length > 1)
                evaluate(m, in->operands[0], column);
            store(m, in->dtype, out, operand(m, in->operands[0], out, m->spares[0]));
        }
    }
}

/* ---- Setting up ---- */

static void set_access(const struct machine *m, struct slot *slot, const struct access *access,
                       int64_t unit_stride)
{
    const int64_t row_length = m->kernel->row_length;
    walk_init(&slot->iterations, access, m->launch->units, unit_stride);
    slot->splits =
        row_length > 1 && walk_split(&slot->iterations, row_length, &slot->rows, &slot->along);
    slot->per_row &= slot->splits;
}

static void set_up(const struct machine *m, const struct batch_memory *memory, int index)
{
    const struct instruction *in = &m->kernel->instructions[index];
    struct slot *slot = &m->slots[index];
    slot->registers = slot->own;
    slot->is_overwritten = slot->is_narrowed = false;
    slot->per_row = !has_access(in) || in->per_row;
    for (int i = 0; in->kind != OP_REDUCE && i < instruction_operand_count(in); i++)
        slot->per_row &= m->slots[in->operands[i]].per_row;

    if (in->kind == OP_LITERAL) {
        union {
            uint64_t u64;
            uint32_t u32;
            uint16_t u16;
            float f32;
            double f64;
        } element = {in->literal};
        registers_load(in->dtype, &element,
                       (struct block){.count = m->tile_iterations, .repeats = 1}, slot->own);
    } else if (instruction_reads(in) || in->kind == OP_STORE) {
        slot->memory = batch_address(memory, in->buffer, 0);
        if (in->turn_stride)
            slot->memory += memory->turn * in->turn_stride * (int64_t)dtype_size(in->dtype);
        slot->is_narrowed = memory->overflow_fault && in->kind != OP_STORE &&
                            in->dtype == GPUD_FLOAT16 &&
                            memory->buffers[in->buffer].storage == STORAGE_ARENA;
        for (int i = kernel_first_store(m->kernel); i < m->kernel->instruction_count; i++)
            slot->is_overwritten |= m->kernel->instructions[i].buffer == in->buffer;
        set_access(m, slot, in->access, buffer_unit_stride(&memory->buffers[in->buffer]));
    } else if (has_access(in)) {
        set_access(m, slot, in->access, in->kind == OP_RANDOM ? RANDOM_UNIT_STRIDE : 0);
    }
}

/* How many elements a walk takes from memory at a stretch. */
static int64_t run_length(const struct walk *walk)
{
    int64_t stride = walk->loop_dims[0].strides[0];
    return stride == 0 || stride == 1 ? min_i64(walk->loop_dims[0].size, SHORT_ROW) : 1;
}

static bool columns_are_faster(const struct machine *m, int64_t all_rows)
{
    const struct kernel *kernel = m->kernel;
    if (kernel->row_length == 1 || all_rows < SHORT_ROW)
        return false;
    int64_t advantage = kernel->row_length < SHORT_ROW / 2 ? SHORT_ROW : 0;
    for (int i = 0; i < kernel->instruction_count; i++) {
        const struct slot *slot = &m->slots[i];
        if (slot->per_row || !has_access(&kernel->instructions[i]))
            continue;
        if (!slot->splits)
            return false;
        advantage += run_length(&slot->rows) - run_length(&slot->iterations);
    }
    return advantage > 0;
}

/* If the kernel transposes a large matrix, the number of iterations from an element that it loads
 * to that element's neighbour in memory. Otherwise 0. */
static int64_t transposed_line(const struct machine *m)
{
    for (int i = 0; m->kernel->row_length == 1 && i < m->kernel->instruction_count; i++) {
        const struct walk *walk = &m->slots[i].iterations;
        if (m->kernel->instructions[i].kind == OP_LOAD && walk->dim_count > 1 &&
            walk->loop_dims[0].size > PATCH_ITERATIONS &&
            walk->loop_dims[0].strides[0] > PATCH_ITERATIONS && walk->loop_dims[1].strides[0] == 1)
            return walk->loop_dims[0].size;
    }
    return 0;
}

/* Uses all of a cache line before the next ones displace it. */
static void run_patches(struct machine *m, int64_t all_rows, int64_t line)
{
    for (int64_t first = 0; first < all_rows; first += PATCH_LINES * line) {
        const int64_t end = min_i64(first + PATCH_LINES * line, all_rows);
        for (int64_t along = 0; along < line; along += PATCH_ITERATIONS) {
            m->rows = min_i64(PATCH_ITERATIONS, line - along);
            for (m->row = first + along; m->row < end; m->row += line)
                run_rows(m);
        }
    }
}

void run_kernel(const struct kernel *kernel, const struct batch_memory *memory)
{
    const int count = kernel->instruction_count;
    const int64_t units = memory->launch->units;
    const size_t bytes = tile_bytes(kernel, units);
    char *tiles = memory->scratch;
    struct machine m = {
        .kernel = kernel,
        .launch = memory->launch,
        .overflow_fault = memory->overflow_fault,
        .slots = (struct slot *)(tiles + (size_t)(count + SPARE_TILES) * bytes),
        .tile_iterations = tile_iterations(kernel, units),
    };
    for (int i = 0; i < SPARE_TILES; i++, tiles += bytes)
        m.spares[i] = tiles;
    for (int i = 0; i < count; i++, tiles += bytes) {
        m.slots[i].own = tiles;
        set_up(&m, memory, i);
    }

    const int64_t all_rows = units * (kernel->iterations / kernel->row_length);
    m.by_column = columns_are_faster(&m, all_rows);
    m.max_columns = m.by_column ? 1 : min_i64(kernel->row_length, m.tile_iterations);
    const int64_t max_rows = m.tile_iterations / m.max_columns, line = transposed_line(&m);
    if (line > 0) {
        run_patches(&m, all_rows, line);
        return;
    }
    for (m.row = 0; m.row < all_rows; m.row += max_rows) {
        m.rows = min_i64(max_rows, all_rows - m.row);
        run_rows(&m);
    }
}
