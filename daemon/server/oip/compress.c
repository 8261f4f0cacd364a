#include "server/oip/compress.h"

#include <strings.h>
#include <zlib.h>

#define STEP_BYTES (16 * MIB) /* zlib counts in 32 bits. */
#define MEMORY_LEVEL 8

const char *const encoding_names[ENCODING_COUNT] = {"identity", "gzip", "deflate"};

gpud_status encoding_parse(const char *name, enum encoding *encoding, gpud_error *err)
{
    for (*encoding = 0; *encoding < ENCODING_COUNT; ++*encoding) {
        if (strcasecmp(name, encoding_names[*encoding]) == 0)
            return GPUD_OK;
    }
    *encoding = ENCODING_IDENTITY;
    return error_set(err, GPUD_UNSUPPORTED, "expected the encoding gzip or deflate, got '%.32s'",
                     name);
}

static int window_bits(enum encoding encoding)
{
    return MAX_WBITS + (encoding == ENCODING_GZIP ? 16 : 0);
}

/* Passes all of `in` through inflate() or deflate(). */
static gpud_status pump(z_stream *z, int (*step)(z_stream *, int), const struct blob *in,
                        struct blob *out, gpud_error *err)
{
    const Bytef *end = (Bytef *)in->data + in->bytes;
    z->next_in = (Bytef *)in->data;
    for (int code = Z_OK; code != Z_STREAM_END;) {
        Bytef chunk[32 * KIB];
        size_t left = (size_t)(end - z->next_in);
        z->avail_in = (uInt)min_size(left, STEP_BYTES);
        z->next_out = chunk;
        z->avail_out = sizeof chunk;
        code = step(z, step == deflate && left <= STEP_BYTES ? Z_FINISH : Z_NO_FLUSH);
        if (code == Z_MEM_ERROR)
            return error_no_memory(err);
        if (code != Z_OK && code != Z_STREAM_END)
            return error_set(err, GPUD_INVALID, "%s", z->msg ? z->msg : "it ends too soon");
        gpud_status status = blob_append(out, chunk, sizeof chunk - z->avail_out, err);
        if (status != GPUD_OK)
            return status;
    }
    if (z->next_in != end)
        return error_set(err, GPUD_INVALID, "%td bytes follow its end", end - z->next_in);
    return GPUD_OK;
}

static gpud_status replace(struct blob *blob, z_stream *z, int (*step)(z_stream *, int),
                           gpud_error *err)
{
    struct blob in = blob_move(blob);
    gpud_status status = blob_reserve(&in, 0, err);
    if (status == GPUD_OK)
        status = pump(z, step, &in, blob, err);
    blob_free(&in);
    return status;
}

gpud_status blob_expand(struct blob *blob, enum encoding encoding, gpud_error *err)
{
    z_stream z = {0};
    if (inflateInit2(&z, window_bits(encoding)) != Z_OK)
        return error_no_memory(err);
    gpud_status status = replace(blob, &z, inflate, err);
    inflateEnd(&z);
    if (status != GPUD_OK)
        error_prefix(err, "expanding the %s request", encoding_names[encoding]);
    return status;
}

gpud_status blob_compress(struct blob *blob, enum encoding encoding, gpud_error *err)
{
    z_stream z = {0};
    if (deflateInit2(&z, Z_BEST_SPEED, Z_DEFLATED, window_bits(encoding), MEMORY_LEVEL,
                     Z_DEFAULT_STRATEGY) != Z_OK)
        return error_no_memory(err);
    gpud_status status = replace(blob, &z, deflate, err);
    deflateEnd(&z);
    return status;
}
