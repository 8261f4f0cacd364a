/* Convolutions. Each output pixel's patch of the input becomes a row of a matrix, a band of pixels
 * at a time. A depthwise convolution is too thin for that, and has a loop of its own.
 */
#include <string.h>

#include "backend/cpu/gemm.h"
#include "backend/cpu/registers.h"

#define BAND_BYTES (2048 * 1024)
#define MIN_BAND_PIXELS 32
#define MAX_BAND_PIXELS 512

/* Images that share their filters. */
struct job {
    const struct conv *conv;
    int64_t element_bytes, pixels;
    const char *in, *filters;
    struct gemm_result result;
    char *scratch;
};

struct pixel {
    int64_t image, at[CONV_AXES];
};

static int64_t volume(const int64_t size[CONV_AXES])
{
    return size[0] * size[1] * size[2];
}

static int64_t patch_length(const struct conv *c)
{
    return volume(c->filter_size) * (c->in_channels / c->geometry.groups);
}

static int64_t band_pixels(const struct conv *c, gpud_dtype dtype)
{
    int64_t fit = BAND_BYTES / (patch_length(c) * (int64_t)dtype_size(dtype));
    int64_t least = min_i64(MIN_BAND_PIXELS, c->images * volume(c->out_size));
    return max_i64(least, min_i64(fit, MAX_BAND_PIXELS));
}

static bool is_depthwise(const struct conv *c, gpud_dtype dtype)
{
    return c->geometry.groups > 1 && c->geometry.groups == c->in_channels &&
           c->in_channels == c->out_channels && register_is_float32(dtype);
}

/* If so, the input already is the matrix of patches. */
static bool is_pointwise(const struct conv *c)
{
    for (int a = 0; a < CONV_AXES; a++)
        if (c->filter_size[a] != 1 || c->geometry.pads[a] != 0 || c->in_size[a] != c->out_size[a])
            return false;
    return conv_pads_evenly(c);
}

size_t conv_scratch_bytes(const struct conv *conv, const struct buffer *buffers)
{
    const gpud_dtype dtype = buffers[conv->epilogue.out].dtype;
    if (is_depthwise(conv, dtype)) {
        int64_t pixels = conv->out_size[2] + conv->in_size[2] + volume(conv->filter_size);
        return (size_t)(pixels * conv->in_channels) * sizeof(float);
    }
    size_t patches = (size_t)(band_pixels(conv, dtype) * patch_length(conv)) * dtype_size(dtype);
    return gemm_scratch_bytes(dtype, conv->epilogue.tf32) + (is_pointwise(conv) ? 0 : patches);
}

static void next_pixel(const struct conv *c, struct pixel *p)
{
    for (int a = CONV_AXES - 1; a >= 0; a--) {
        if (++p->at[a] < c->out_size[a])
            return;
        p->at[a] = 0;
    }
    p->image++;
}

/* The input's coordinate under a tap of the filter. It may lie in the padding. */
static int64_t coordinate(const struct conv *c, const struct pixel *p, int axis, int64_t tap)
{
    const struct conv_geometry *g = &c->geometry;
    return p->at[axis] * g->strides[axis] + tap * g->dilations[axis] - g->pads[axis];
}

/* The first input pixel of the line under a line of the filter, or -1 in the padding. */
static int64_t line_start(const struct conv *c, const struct pixel *p, int64_t tap_z, int64_t tap_y)
{
    int64_t z = coordinate(c, p, 0, tap_z), y = coordinate(c, p, 1, tap_y);
    if (z < 0 || z >= c->in_size[0] || y < 0 || y >= c->in_size[1])
        return -1;
    return ((p->image * c->in_size[0] + z) * c->in_size[1] + y) * c->in_size[2];
}

static char *copy_line(const struct job *job, const char *in, int64_t line, int64_t x, char *to)
{
    const struct conv *c = job->conv;
    const int64_t taps = c->filter_size[2], dilation = c->geometry.dilations[2];
    const int64_t pixel_bytes = c->in_channels * job->element_bytes;
    const int64_t bytes = c->geometry.groups == 1 ? pixel_bytes : pixel_bytes / c->geometry.groups;
    if (line >= 0 && x >= 0 && x + taps <= c->in_size[2] && dilation == 1 && bytes == pixel_bytes) {
        memcpy(to, in + (line + x) * bytes, (size_t)(taps * bytes));
        return to + taps * bytes;
    }
    for (int64_t tap = 0; tap < taps; tap++, x += dilation, to += bytes) {
        if (line >= 0 && x >= 0 && x < c->in_size[2])
            memcpy(to, in + (line + x) * pixel_bytes, (size_t)bytes);
        else
            memset(to, 0, (size_t)bytes);
    }
    return to;
}

/* Copies the patches of `count` pixels from `*p` on. `in` points at a group's first channel. */
static void copy_patches(const struct job *job, const char *in, struct pixel *p, int64_t count,
                         char *to)
{
    const struct conv *c = job->conv;
    for (int64_t i = 0; i < count; i++, next_pixel(c, p))
        for (int64_t z = 0; z < c->filter_size[0]; z++)
            for (int64_t y = 0; y < c->filter_size[1]; y++)
                to = copy_line(job, in, line_start(c, p, z, y), coordinate(c, p, 2, 0), to);
}

static void run_group(const struct job *job, int64_t group)
{
    const struct conv *c = job->conv;
    const int64_t n = c->out_channels / c->geometry.groups, k = patch_length(c);
    const char *in = job->in + group * (c->in_channels / c->geometry.groups) * job->element_bytes;
    char *patches = job->scratch + gemm_scratch_bytes(job->result.dtype, job->result.tf32);
    const bool pointwise = is_pointwise(c);
    const int64_t band = pointwise ? job->pixels : band_pixels(c, job->result.dtype);
    struct pixel p = {0};
    for (int64_t first = 0; first < job->pixels; first += band) {
        struct gemm gemm = {
            .m = min_i64(band, job->pixels - first),
            .n = n,
            .k = k,
            .left = {in, c->in_channels, 1},
            .right = {job->filters + group * n * k * job->element_bytes, 1, k},
            .result = gemm_result_at(&job->result, first, group * n),
        };
        if (!pointwise) {
            copy_patches(job, in, &p, gemm.m, patches);
            gemm.left = (struct gemm_operand){patches, k, 1};
        }
        gemm_run(&gemm, job->scratch);
    }
}

/* Adds one line of the filter, [taps, channels], along a line of the input to a line of sums. */
VECTORISED static void add_depthwise_line(const struct conv *c, const float *in, const float *taps,
                                          float *sums)
{
    const int64_t channels = c->in_channels, stride = c->geometry.strides[2];
    for (int64_t tap = 0; tap < c->filter_size[2]; tap++, taps += channels) {
        const int64_t shift = tap * c->geometry.dilations[2] - c->geometry.pads[2];
        const int64_t first = ceil_div(max_i64(-shift, 0), stride);
        const int64_t end =
            min_i64(c->out_size[2], ceil_div(max_i64(c->in_size[2] - shift, 0), stride));
        for (int64_t x = first; x < end; x++) {
            const float *from = in + (x * stride + shift) * channels;
            float *to = sums + x * channels;
#pragma GCC ivdep
            for (int64_t i = 0; i < channels; i++)
                to[i] += from[i] * taps[i];
        }
    }
}

static void run_depthwise(const struct job *job)
{
    const struct conv *c = job->conv;
    const gpud_dtype dtype = job->result.dtype;
    const int64_t channels = c->in_channels, tap_count = volume(c->filter_size);
    const int64_t width = c->out_size[2], in_count = c->in_size[2] * channels;
    float *sums = (float *)job->scratch, *spare = sums + width * channels, *taps = spare + in_count;
    registers_load(dtype, job->filters, (struct block){0, channels, tap_count, tap_count, 1}, taps);

    struct pixel p = {0};
    for (int64_t first = 0; first < job->pixels; first += width) {
        memset(sums, 0, (size_t)(width * channels) * sizeof(float));
        for (int64_t i = 0; i < c->filter_size[0] * c->filter_size[1]; i++) {
            const int64_t line = line_start(c, &p, i / c->filter_size[1], i % c->filter_size[1]);
            if (line >= 0)
                add_depthwise_line(c,
                                   registers_view(dtype, job->in, line * channels, in_count, spare),
                                   taps + i * c->filter_size[2] * channels, sums);
        }
        const struct gemm_result to = gemm_result_at(&job->result, first, 0);
        gemm_finish(&to, sums, width, channels);
        p.at[2] = width - 1;
        next_pixel(c, &p);
    }
}

void run_conv(const struct conv *conv, const struct batch_memory *memory)
{
    const struct buffer *buffers = memory->buffers;
    const gpud_dtype dtype = buffers[conv->epilogue.out].dtype;
    const int64_t units = memory->launch->units, pixels = conv->images * volume(conv->out_size);
    const bool joined = buffers[conv->filters].storage == STORAGE_WEIGHT &&
                        buffers[conv->epilogue.out].count == pixels * conv->out_channels &&
                        buffer_unit_stride(&buffers[conv->in]) ==
                            conv->images * volume(conv->in_size) * conv->in_channels;
    for (int64_t unit = 0; unit < (joined ? 1 : units); unit++) {
        const struct job job = {
            .conv = conv,
            .element_bytes = (int64_t)dtype_size(dtype),
            .pixels = joined ? units * pixels : pixels,
            .in = batch_address(memory, conv->in, unit),
            .filters = batch_address(memory, conv->filters, unit),
            .result = gemm_result(&conv->epilogue, conv->in, memory, unit, conv->out_channels),
            .scratch = memory->scratch,
        };
        if (is_depthwise(conv, dtype))
            run_depthwise(&job);
        else
            for (int64_t group = 0; group < conv->geometry.groups; group++)
                run_group(&job, group);
    }
}
