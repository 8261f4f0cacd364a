/* steps.c: the steps that compute a stored value, and the buffers that they need. */
#include "compiler/compiler.h"
#include "compiler/fusion.h"

/* Bounds the work of looking through movements, for each user of a chain of them. */
#define MAX_MOVEMENTS 32

static bool is_stored(const struct fusion *f, const struct value *v)
{
    return v->data || f->demands[v->position].buffer != NO_BUFFER;
}

/* Follows the movements before `v`. Returns where they start, or NULL if no view of the given shape
 * can do them. */
static struct value *find_view(const struct fusion *f, struct value *v, struct view *view)
{
    struct access access = access_identity(value_count(v));
    for (int i = 0; i < MAX_MOVEMENTS && value_only_moves(v) && !is_stored(f, v); i++) {
        struct view movement = view_of_movement(v);
        if (!access_through(&access, &movement))
            return NULL;
        v = v->operands[0];
    }
    return access_as_view(&access, view) ? v : NULL;
}

int steps_view(struct fusion *f, struct value *v, struct view *view,
               bool (*accept)(const struct view *view, int64_t buffer_count))
{
    *view = (struct view){v->shape};
    struct value *source = find_view(f, v, view);
    if (source && (!accept || accept(view, value_count(source))))
        return fusion_store(f, source);
    if (!accept && v->prim == PRIM_EXPAND && !is_stored(f, v)) {
        *view = view_of_movement(v);
        return fusion_store(f, v->operands[0]);
    }
    *view = view_dense(&v->shape);
    return fusion_store(f, v);
}

/* Axes of size 1 have no stride of their own, so they get the one that BLAS wants. */
static struct matrix matrix_of(const struct view *view, int buffer)
{
    struct matrix m = {buffer, view->offset, view->strides[0], view->strides[1], view->strides[2]};
    int64_t rows = view->shape.dims[1], columns = view->shape.dims[2];
    if (columns == 1)
        m.column_stride = rows == 1 || m.row_stride != 1 ? 1 : rows;
    if (rows == 1)
        m.row_stride = m.column_stride == 1 ? columns : 1;
    if (view->shape.dims[0] == 1)
        m.batch_stride = 0;
    return m;
}

/* BLAS can read it at full speed, and units continue its batches. */
static bool is_matrix(const struct view *view, int64_t buffer_count)
{
    struct matrix m = matrix_of(view, NO_BUFFER);
    int64_t batches = view->shape.dims[0], rows = view->shape.dims[1],
            columns = view->shape.dims[2];
    bool by_rows = m.column_stride == 1 && m.row_stride >= columns;
    bool by_columns = m.row_stride == 1 && m.column_stride >= rows;
    bool whole = shape_count(&view->shape) == buffer_count;
    bool aligned = (m.offset | (by_rows ? m.row_stride : m.column_stride) | buffer_count) % 8 == 0;
    return (by_rows || by_columns) && (whole || aligned) &&
           (batches == 1 || m.batch_stride * batches == buffer_count);
}

/* Units also continue its rows, so that a whole batch is one product with a weight. */
static bool is_stack_of_rows(const struct view *view, int64_t buffer_count)
{
    struct matrix m = matrix_of(view, NO_BUFFER);
    int64_t rows = view->shape.dims[1];
    return is_matrix(view, buffer_count) && m.column_stride == 1 &&
           (rows == 1 || view->shape.dims[0] > 1 || m.row_stride * rows == buffer_count);
}

static bool is_by_rows(const struct view *view, int64_t buffer_count)
{
    const struct matrix m = matrix_of(view, NO_BUFFER);
    return is_matrix(view, buffer_count) && m.column_stride == 1 &&
           (m.offset | m.batch_stride | m.row_stride) % 8 == 0;
}

static struct view transposed(const struct view *view)
{
    const int64_t *dims = view->shape.dims, *strides = view->strides;
    return (struct view){
        SHAPE(dims[0], dims[2], dims[1]), {strides[0], strides[2], strides[1]}, view->offset};
}

/* An attention's keys are the columns of their operand, and each must be contiguous. */
static struct matrix key_matrix(struct fusion *f, struct value *v)
{
    struct view view = {v->shape};
    struct value *source = find_view(f, v, &view);
    struct view keys = transposed(&view);
    if (source && is_by_rows(&keys, value_count(source)))
        return matrix_of(&view, fusion_store(f, source));
    /* The copy is made when the value's turn comes, which is after its product's. */
    int *buffer = &f->demands[v->position].transposed_buffer;
    if (*buffer == NO_BUFFER)
        *buffer = fusion_add_buffer(f, STORAGE_ARENA, v, 0);
    keys = view_dense(&keys.shape);
    view = transposed(&keys);
    return matrix_of(&view, *buffer);
}

void steps_transpose(struct fusion *f, struct value *v, int buffer)
{
    const struct view dense = view_dense(&v->shape), view = transposed(&dense);
    kernel_copy_in_order(f, v, buffer, access_of_view(&view));
}

static struct matrix operand_matrix(struct fusion *f, struct value *v,
                                    bool (*accept)(const struct view *view, int64_t buffer_count))
{
    struct view view;
    int buffer = steps_view(f, v, &view, accept);
    return matrix_of(&view, buffer);
}

/* Tensor cores want both operands to run along k. A weight that may be lent stays as it is. */
static struct matrix weight_matrix(struct fusion *f, struct value *v)
{
    const struct value *origin = v->prim == PRIM_RESHAPE ? v->operands[0] : v;
    if (f->arrangement.target->reads_host && origin->data && value_bytes(v) >= LEAST_LENT_BYTES)
        return operand_matrix(f, v, is_matrix);
    int *buffer = &f->demands[v->position].transposed_buffer;
    if (*buffer == NO_BUFFER)
        *buffer = fusion_add_weight(f, ir_move_axis(f->b, v, 2, 1));
    int64_t k = v->shape.dims[1], n = v->shape.dims[2];
    return matrix_of(&(struct view){v->shape, {n * k, 1, k}}, *buffer);
}

static struct epilogue epilogue_of(struct fusion *f, const struct value *v, int out)
{
    struct value *bias = v->operands[PRODUCT_BIAS], *addend = v->operands[PRODUCT_ADDEND];
    return (struct epilogue){
        .out = out,
        .bias = bias ? fusion_store(f, bias) : NO_BUFFER,
        .addend = addend ? fusion_store(f, addend) : NO_BUFFER,
        .activation = v->attr.op,
    };
}

static void compute_matmul(struct fusion *f, const struct value *v, int out)
{
    struct value *left = v->operands[PRODUCT_LEFT], *right = v->operands[PRODUCT_RIGHT];
    bool by_weight = f->arrangement.target && !right->varies;
    struct matmul matmul = {
        .batches = v->shape.dims[0],
        .m = v->shape.dims[1],
        .n = v->shape.dims[2],
        .k = left->shape.dims[2],
    };
    if (v->attr.role != PRODUCT_ALONE) {
        matmul.left =
            operand_matrix(f, left, v->attr.role == PRODUCT_SCORES ? is_by_rows : is_matrix);
        matmul.right = v->attr.role == PRODUCT_SCORES ? key_matrix(f, right)
                                                      : operand_matrix(f, right, is_by_rows);
    } else {
        matmul.left = operand_matrix(f, left, by_weight ? is_stack_of_rows : is_matrix);
        matmul.right = by_weight ? weight_matrix(f, right) : operand_matrix(f, right, is_matrix);
    }
    matmul.epilogue = epilogue_of(f, v, out);
    fusion_add_step(f, (struct step){STEP_MATMUL, .matmul = matmul});
}

static void compute_conv(struct fusion *f, const struct value *v, int out)
{
    struct value *in = v->operands[PRODUCT_LEFT], *filters = v->operands[PRODUCT_RIGHT];
    struct conv conv = {
        .images = v->shape.dims[0],
        .in_channels = in->shape.dims[CONV_AXES + 1],
        .out_channels = v->shape.dims[CONV_AXES + 1],
        .geometry = v->attr.conv,
    };
    for (int i = 0; i < CONV_AXES; i++) {
        conv.in_size[i] = in->shape.dims[i + 1];
        conv.filter_size[i] = filters->shape.dims[i + 1];
        conv.out_size[i] = v->shape.dims[i + 1];
    }
    conv.in = fusion_store(f, in);
    conv.filters = fusion_store(f, filters);
    conv.epilogue = epilogue_of(f, v, out);
    fusion_add_step(f, (struct step){STEP_CONV, .conv = conv});
}

static void compute_scatter(struct fusion *f, const struct value *v, int out)
{
    int axis = v->attr.axis;
    struct scatter scatter = {
        .out = out,
        .outer = shape_span(&v->shape, 0, axis),
        .size = v->shape.dims[axis],
        .count = v->operands[2]->shape.dims[axis],
        .inner = shape_span(&v->shape, axis + 1, v->shape.rank),
        .op = v->attr.op,
        .fault = fusion_add_fault(f, v),
    };
    /* Indices are often the same all along `inner`, and then need not be spread out. */
    struct view indices = {SHAPE(scatter.outer, scatter.count, scatter.inner)};
    struct value *source = find_view(f, v->operands[1], &indices);
    if (!source)
        indices = view_dense(&SHAPE(scatter.outer, scatter.count, scatter.inner));
    scatter.indices =
        (struct matrix){fusion_store(f, source ? source : v->operands[1]), indices.offset,
                        indices.strides[0], indices.strides[1], indices.strides[2]};
    scatter.updates = fusion_store(f, value_is_widened(v->operands[2]) ? v->operands[2]->operands[0]
                                                                       : v->operands[2]);
    fusion_add_step(f, (struct step){STEP_SCATTER, .scatter = scatter});
    /* Steps are made last first, so this copy runs before the scatter. */
    kernel_copy(f, v->operands[0], out, access_identity(value_count(v)));
}

static void compute_lines(struct fusion *f, const struct value *v, int out)
{
    int64_t length = v->shape.dims[v->shape.rank - 1];
    struct lines lines = {fusion_store(f, v->operands[0]), out, value_count(v) / length, length,
                          v->attr.descending};
    fusion_add_step(f, (struct step){v->prim == PRIM_SORT ? STEP_SORT : STEP_SCAN, .lines = lines});
}

void steps_compute(struct fusion *f, struct value *v, int buffer)
{
    switch (v->prim) {
    case PRIM_MATMUL:
        compute_matmul(f, v, buffer);
        break;
    case PRIM_CONV:
        compute_conv(f, v, buffer);
        break;
    case PRIM_CONCAT:
        concat_write(f, v, buffer, view_dense(&v->shape));
        break;
    case PRIM_SCATTER:
        compute_scatter(f, v, buffer);
        break;
    case PRIM_SORT:
    case PRIM_SCAN:
        compute_lines(f, v, buffer);
        break;
    case PRIM_CARRIED:
        loop_start_carried(f, v, buffer);
        break;
    case PRIM_RESULT:
        loop_request_result(f, v, buffer);
        break;
    default:
        kernel_compute(f, v, buffer);
    }
}
