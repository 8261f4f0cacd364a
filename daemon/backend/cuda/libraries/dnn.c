/* dnn.c: convolution steps on cuDNN.
 *
 * The algorithms are its engines for the convolution fused with its bias, addend and ReLU; and then
 * those for the bare convolution, with a kernel of ours after it.
 */
#include <stdlib.h>

#include "backend/cuda/libraries/descriptors.h"
#include "backend/cuda/libraries/known_faults.h"
#include "backend/cuda/libraries/library.h"

#define LISTED_ENGINES 40
#define FUSED_ALGORITHMS 6
#define ALGORITHMS (FUSED_ALGORITHMS + 3)

enum tensor_id {
    TENSOR_IN = 1,
    TENSOR_FILTERS,
    TENSOR_OUT,
    TENSOR_BIAS,
    TENSOR_ADDEND,
    TENSOR_BETWEEN, /* And up: never stored. */
};

/* The engines that cuDNN suggests for one form, less those that are too slow to build or lose
 * precision. */
struct engines {
    bool listed;
    int count;
    cudnnBackendDescriptor_t configs[LISTED_ENGINES];
};

struct dnn {
    cudnnHandle_t handle; /* For making plans. NULL if cuDNN does not apply. */
    struct conv conv;
    gpud_dtype dtype;
    int64_t images;
    int first_axis; /* The spatial axes before it are trivial, and hidden from cuDNN. */
    struct descriptors made;
    struct engines fused, bare;
    cudnnBackendDescriptor_t plans[ALGORITHMS];
    struct library_versions versions;
    int algorithm;
};

static const cudnnDataType_t compute_type = CUDNN_DATA_FLOAT;

/* Channels last. `sizes` may be NULL for ones. */
static cudnnBackendDescriptor_t tensor(struct dnn *s, int64_t id, int64_t count, int64_t channels,
                                       const int64_t *sizes)
{
    int rank = 2 + CONV_AXES - s->first_axis;
    int64_t dims[2 + CONV_AXES] = {count, channels}, strides[2 + CONV_AXES] = {channels, 1};
    for (int axis = rank - 1; axis >= 2; axis--) {
        dims[axis] = sizes ? sizes[s->first_axis + axis - 2] : 1;
        strides[axis] = strides[0];
        strides[0] *= dims[axis];
    }
    const bool is_virtual = id >= TENSOR_BETWEEN;
    const int64_t alignment = 32;
    cudnnDataType_t type = s->dtype == GPUD_FLOAT16 ? CUDNN_DATA_HALF : CUDNN_DATA_BFLOAT16;
    if (is_virtual || s->dtype == GPUD_FLOAT32)
        type = compute_type;
    return DESCRIBE(&s->made, CUDNN_BACKEND_TENSOR_DESCRIPTOR,
                    {CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE, 1, &type},
                    {CUDNN_ATTR_TENSOR_DIMENSIONS, CUDNN_TYPE_INT64, rank, dims},
                    {CUDNN_ATTR_TENSOR_STRIDES, CUDNN_TYPE_INT64, rank, strides},
                    {CUDNN_ATTR_TENSOR_UNIQUE_ID, CUDNN_TYPE_INT64, 1, &id},
                    {CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, CUDNN_TYPE_INT64, 1, &alignment},
                    {CUDNN_ATTR_TENSOR_IS_VIRTUAL, CUDNN_TYPE_BOOLEAN, 1, &is_virtual});
}

static cudnnBackendDescriptor_t result_tensor(struct dnn *s, int64_t id)
{
    return tensor(s, id, s->images, s->conv.out_channels, s->conv.out_size);
}

static cudnnBackendDescriptor_t convolution(struct dnn *s, cudnnBackendDescriptor_t y)
{
    static const cudnnConvolutionMode_t mode = CUDNN_CROSS_CORRELATION;
    static const float one = 1, zero = 0;
    const struct conv *c = &s->conv;
    const struct conv_geometry *g = &c->geometry;
    const int64_t axes = CONV_AXES - s->first_axis;
    cudnnBackendDescriptor_t x = tensor(s, TENSOR_IN, s->images, c->in_channels, c->in_size);
    cudnnBackendDescriptor_t w =
        tensor(s, TENSOR_FILTERS, c->out_channels, c->in_channels / g->groups, c->filter_size);
    cudnnBackendDescriptor_t geometry = DESCRIBE(
        &s->made, CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR,
        {CUDNN_ATTR_CONVOLUTION_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, 1, &compute_type},
        {CUDNN_ATTR_CONVOLUTION_CONV_MODE, CUDNN_TYPE_CONVOLUTION_MODE, 1, &mode},
        {CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, CUDNN_TYPE_INT64, 1, &axes},
        {CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, CUDNN_TYPE_INT64, axes, g->pads + s->first_axis},
        {CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, CUDNN_TYPE_INT64, axes, g->pads + s->first_axis},
        {CUDNN_ATTR_CONVOLUTION_DILATIONS, CUDNN_TYPE_INT64, axes, g->dilations + s->first_axis},
        {CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, CUDNN_TYPE_INT64, axes,
         g->strides + s->first_axis});
    return DESCRIBE(&s->made, CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR,
                    LINK(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X, x),
                    LINK(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W, w),
                    LINK(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y, y),
                    LINK(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC, geometry),
                    {CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA, CUDNN_TYPE_FLOAT, 1, &one},
                    {CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA, CUDNN_TYPE_FLOAT, 1, &zero});
}

/* y = mode(x, scale * other). `other` may be NULL. */
static cudnnBackendDescriptor_t pointwise(struct dnn *s, cudnnPointwiseMode_t mode,
                                          cudnnBackendDescriptor_t x,
                                          cudnnBackendDescriptor_t other, float scale,
                                          cudnnBackendDescriptor_t y)
{
    cudnnBackendDescriptor_t function =
        DESCRIBE(&s->made, CUDNN_BACKEND_POINTWISE_DESCRIPTOR,
                 {CUDNN_ATTR_POINTWISE_MODE, CUDNN_TYPE_POINTWISE_MODE, 1, &mode},
                 {CUDNN_ATTR_POINTWISE_MATH_PREC, CUDNN_TYPE_DATA_TYPE, 1, &compute_type});
    return DESCRIBE(&s->made, CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR,
                    LINK(CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR, function),
                    LINK(CUDNN_ATTR_OPERATION_POINTWISE_XDESC, x),
                    LINK(CUDNN_ATTR_OPERATION_POINTWISE_YDESC, y),
                    {CUDNN_ATTR_OPERATION_POINTWISE_BDESC, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1,
                     other ? (const void *)&other : NULL},
                    {CUDNN_ATTR_OPERATION_POINTWISE_ALPHA2, CUDNN_TYPE_FLOAT, 1, &scale});
}

/* The precompiled engines know one pattern: convolution, addend, bias, activation. An addend that
 * is missing has a scale of 0, and is then not read. The check of each engine shows that, since the
 * result starts as NaN. */
static cudnnBackendDescriptor_t operation_graph(struct dnn *s, bool fused)
{
    const struct epilogue *epilogue = &s->conv.epilogue;
    cudnnBackendDescriptor_t out = result_tensor(s, TENSOR_OUT), between[3], operations[4];
    for (int i = 0; i < 3; i++)
        between[i] = fused ? result_tensor(s, TENSOR_BETWEEN + i) : out;
    operations[0] = convolution(s, between[0]);
    if (fused) {
        operations[1] =
            pointwise(s, CUDNN_POINTWISE_ADD, between[0], result_tensor(s, TENSOR_ADDEND),
                      epilogue->addend != NO_BUFFER ? 1.0F : 0.0F, between[1]);
        operations[2] =
            pointwise(s, CUDNN_POINTWISE_ADD, between[1],
                      tensor(s, TENSOR_BIAS, 1, s->conv.out_channels, NULL), 1, between[2]);
        operations[3] = pointwise(s,
                                  epilogue->activation == MAP_RELU ? CUDNN_POINTWISE_RELU_FWD
                                                                   : CUDNN_POINTWISE_IDENTITY,
                                  between[2], NULL, 1, out);
    }
    return DESCRIBE(
        &s->made, CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR,
        {CUDNN_ATTR_OPERATIONGRAPH_OPS, CUDNN_TYPE_BACKEND_DESCRIPTOR, fused ? 4 : 1,
         (const void *)operations},
        {CUDNN_ATTR_OPERATIONGRAPH_HANDLE, CUDNN_TYPE_HANDLE, 1, (const void *)&s->handle});
}

static bool is_acceptable(struct dnn *s, cudnnBackendDescriptor_t config)
{
    cudnnBackendNumericalNote_t numerics[CUDNN_NUMERICAL_NOTE_TYPE_COUNT];
    cudnnBackendBehaviorNote_t habits[CUDNN_BEHAVIOR_NOTE_TYPE_COUNT];
    int64_t one, number = -1, numeric_count = 0, habit_count = 0;
    int kept = s->made.count;
    cudnnBackendDescriptor_t engine =
        descriptor_make(&s->made, CUDNN_BACKEND_ENGINE_DESCRIPTOR, NULL, 0);
    bool good =
        engine &&
        !cudnnBackendGetAttribute(config, CUDNN_ATTR_ENGINECFG_ENGINE,
                                  CUDNN_TYPE_BACKEND_DESCRIPTOR, 1, &one, (void *)&engine) &&
        !cudnnBackendGetAttribute(engine, CUDNN_ATTR_ENGINE_NUMERICAL_NOTE,
                                  CUDNN_TYPE_NUMERICAL_NOTE, ARRAY_LEN(numerics), &numeric_count,
                                  numerics) &&
        !cudnnBackendGetAttribute(engine, CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE, CUDNN_TYPE_BEHAVIOR_NOTE,
                                  ARRAY_LEN(habits), &habit_count, habits) &&
        !cudnnBackendGetAttribute(engine, CUDNN_ATTR_ENGINE_GLOBAL_INDEX, CUDNN_TYPE_INT64, 1, &one,
                                  &number) &&
        !dnn_is_faulty(s->versions, number, s->first_axis == 0);
    descriptors_free(&s->made, kept);

    unsigned refused =
        1U << CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION | 1U << CUDNN_NUMERICAL_NOTE_FFT;
    if (s->dtype != GPUD_FLOAT32)
        refused |= 1U << CUDNN_NUMERICAL_NOTE_WINOGRAD;
    else
        refused |= 1U << CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS |
                   (s->conv.epilogue.tf32 ? 0 : 1U << CUDNN_NUMERICAL_NOTE_TENSOR_CORE);
    for (int64_t i = 0; i < numeric_count && good; i++)
        good = !(refused >> numerics[i] & 1);
    for (int64_t i = 0; i < habit_count && good; i++)
        good = habits[i] != CUDNN_BEHAVIOR_NOTE_RUNTIME_COMPILATION;
    return good;
}

static void list_engines(struct dnn *s, bool fused, struct engines *engines)
{
    static const cudnnBackendHeurMode_t mode = CUDNN_HEUR_MODE_A;
    engines->listed = true;
    cudnnBackendDescriptor_t graph = operation_graph(s, fused);
    cudnnBackendDescriptor_t heuristics =
        DESCRIBE(&s->made, CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR,
                 LINK(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, graph),
                 {CUDNN_ATTR_ENGINEHEUR_MODE, CUDNN_TYPE_HEUR_MODE, 1, &mode});
    cudnnBackendDescriptor_t configs[LISTED_ENGINES];
    for (int i = 0; i < LISTED_ENGINES; i++)
        configs[i] = descriptor_make(&s->made, CUDNN_BACKEND_ENGINECFG_DESCRIPTOR, NULL, 0);
    int64_t count = 0;
    if (s->made.error || cudnnBackendGetAttribute(heuristics, CUDNN_ATTR_ENGINEHEUR_RESULTS,
                                                  CUDNN_TYPE_BACKEND_DESCRIPTOR, LISTED_ENGINES,
                                                  &count, (void *)configs))
        return;
    for (int i = 0; i < min_i64(count, LISTED_ENGINES); i++) {
        if (is_acceptable(s, configs[i]))
            engines->configs[engines->count++] = configs[i];
    }
}

static cudnnBackendDescriptor_t make_plan(struct dnn *s, int algorithm)
{
    bool fused = algorithm < FUSED_ALGORITHMS;
    struct engines *engines = fused ? &s->fused : &s->bare;
    int index = fused ? algorithm : algorithm - FUSED_ALGORITHMS;
    s->made.error = CUDNN_STATUS_SUCCESS;
    if (!s->handle || (fused && s->conv.epilogue.bias == NO_BUFFER))
        return NULL;
    if (!engines->listed)
        list_engines(s, fused, engines);
    if (index >= engines->count)
        return NULL;

    cudnnBackendDescriptor_t plan =
        DESCRIBE(&s->made, CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR,
                 {CUDNN_ATTR_EXECUTION_PLAN_HANDLE, CUDNN_TYPE_HANDLE, 1, (const void *)&s->handle},
                 LINK(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, engines->configs[index]));
    int64_t one, workspace_bytes = 0;
    if (!plan || cudnnBackendGetAttribute(plan, CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE,
                                          CUDNN_TYPE_INT64, 1, &one, &workspace_bytes))
        return NULL;
    return workspace_bytes <= (int64_t)WORKSPACE_BYTES ? plan : NULL;
}

static bool dnn_select(void *state, int algorithm)
{
    struct dnn *s = state;
    s->algorithm = algorithm;
    if (!s->plans[algorithm])
        s->plans[algorithm] = make_plan(s, algorithm);
    return s->plans[algorithm] != NULL;
}

static gpud_status dnn_open(const struct gpu *gpu, struct library_context *libraries,
                            const struct program *program, const struct step *step, int64_t units,
                            void **state, gpud_error *err)
{
    const struct conv *c = &step->conv;
    struct dnn *s = *state = calloc(1, sizeof *s);
    if (!s)
        return error_no_memory(err);
    s->conv = *c;
    s->dtype = program->buffers[c->in].dtype;
    s->images = units * c->images;
    s->first_axis = conv_is_flat(c);
    s->versions = (struct library_versions){gpu->arch, cublasLtGetVersion(), cudnnGetVersion()};
    if (s->dtype == GPUD_FLOAT64 || program->buffers[c->filters].storage != STORAGE_WEIGHT ||
        program->buffers[c->in].storage == STORAGE_WEIGHT || !conv_pads_evenly(c))
        return GPUD_OK;
    return library_context_dnn(libraries, &s->handle, err);
}

static gpud_status dnn_enqueue(void *state, const struct node *node,
                               const struct launch_context *context, gpud_error *err)
{
    static const int64_t ids[] = {TENSOR_IN, TENSOR_FILTERS, TENSOR_OUT, TENSOR_BIAS,
                                  TENSOR_ADDEND};
    struct dnn *s = state;
    cudnnHandle_t handle;
    gpud_status status = library_context_dnn(context->libraries, &handle, err);
    if (status != GPUD_OK)
        return status;
    const struct conv *c = &node->steps->conv;
    const int buffers[] = {c->in, c->filters, c->epilogue.out, c->epilogue.bias,
                           c->epilogue.addend != NO_BUFFER ? c->epilogue.addend : c->epilogue.out};
    void *addresses[ARRAY_LEN(buffers)];
    for (size_t i = 0; i < ARRAY_LEN(buffers); i++)
        addresses[i] = buffer_address(context, buffers[i], 0);
    void *workspace = context->arena + context->executable->workspace_offset;
    bool fused = s->algorithm < FUSED_ALGORITHMS;
    int kept = s->made.count, count = fused ? 5 : 3;
    s->made.error = CUDNN_STATUS_SUCCESS;
    cudnnBackendDescriptor_t pack = DESCRIBE(
        &s->made, CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR,
        {CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR, count,
         (const void *)addresses},
        {CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, CUDNN_TYPE_INT64, count, ids},
        {CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR, 1, (const void *)&workspace});
    cudnnStatus_t error = pack ? cudnnSetStream(handle, context->stream) : s->made.error;
    if (error == CUDNN_STATUS_SUCCESS)
        error = cudnnBackendExecute(handle, s->plans[s->algorithm], pack);
    cudnnSetStream(handle, context->libraries->stream);
    descriptors_free(&s->made, kept);
    if (error != CUDNN_STATUS_SUCCESS)
        return error_set(err, GPUD_INTERNAL, "cuDNN: %s", cudnnGetErrorString(error));
    return fused || !node->finish ? GPUD_OK : launch_kernel(context, node->finish, err);
}

static void dnn_close(void *state)
{
    struct dnn *s = state;
    descriptors_free(&s->made, 0);
    free(s);
}

const struct library dnn_library = {"cudnn",    ALGORITHMS,  dnn_open,
                                    dnn_select, dnn_enqueue, dnn_close};
