#include "wire.h"

#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "compiler/fold.h"
#include "tests/unit/unit.h"

enum {
    VARINT = 0,
    DELIMITED = 2,
    FIXED32 = 5
};

static void put_varint(FILE *out, uint64_t number)
{
    for (; number >= 0x80; number >>= 7)
        fputc((int)(number & 0x7f) | 0x80, out);
    fputc((int)number, out);
}

static uint8_t *encode_fields(char **text, size_t *bytes);

static void put_delimited(FILE *out, char kind, char **text)
{
    size_t bytes;
    if (kind == '{') {
        uint8_t *nested = encode_fields(text, &bytes);
        put_varint(out, bytes);
        fwrite(nested, 1, bytes, out);
        free(nested);
    } else {
        size_t length = strcspn(*text, kind == '<' ? ">" : "'"), step = kind == '<' ? 2 : 1;
        put_varint(out, length / step);
        for (const char *end = *text + length; *text < end; *text += step)
            fputc(step == 1 ? **text : (int)strtol((char[]){**text, (*text)[1], 0}, NULL, 16), out);
    }
    assert_true(*(*text)++);
}

static uint8_t *encode_fields(char **text, size_t *bytes)
{
    char *data;
    FILE *out = open_memstream(&data, bytes);
    assert_non_null(out);
    for (*text += strspn(*text, " "); **text && **text != '}'; *text += strspn(*text, " ")) {
        uint64_t tag = strtoull(*text, text, 10) << 3;
        char kind = *(*text)++;
        put_varint(out, tag | (kind == ':' ? VARINT : kind == '~' ? FIXED32 : DELIMITED));
        if (kind == ':')
            put_varint(out, (uint64_t)strtoll(*text, text, 10));
        else if (kind == '~')
            fwrite(&(float){strtof(*text, text)}, sizeof(float), 1, out);
        else
            put_delimited(out, kind, text);
    }
    fclose(out);
    return (uint8_t *)data;
}

uint8_t *wire_encode(const char *notation, size_t *bytes)
{
    char *text = (char *)notation;
    uint8_t *data = encode_fields(&text, bytes);
    assert_string_equal(text, "");
    return data;
}

void write_file(const char *path, const void *data, size_t bytes)
{
    FILE *file = fopen(path, "wb");
    assert_non_null(file);
    assert_int_equal(fwrite(data, 1, bytes, file), bytes);
    assert_int_equal(fclose(file), 0);
}

void wire_write(const char *path, const char *notation)
{
    size_t bytes;
    uint8_t *data = wire_encode(notation, &bytes);
    write_file(path, data, bytes);
    free(data);
}

gpud_status evaluate(const struct onnx_model *model, double results[2], gpud_error *err)
{
    const struct source *source = onnx_source(model);
    if (source->signature.input_count > 1 || source->signature.output_count != 1)
        return error_set(err, GPUD_INVALID, "it has too many inputs or outputs");
    struct builder *b = builder_create(false);
    if (!b)
        return error_no_memory(err);
    struct value *x = ir_constant(b, GPUD_FLOAT32, SHAPE(2), (float[]){1, -2}), *y = NULL;
    source->lower(source, b, &x, &y);
    const void *data = fold_data(b, ir_reshape(b, y, SHAPE(2)));
    for (size_t i = 0; data && i < 2; i++)
        results[i] = element_get_float(y->dtype, data, i);
    gpud_status status = builder_status(b, err);
    builder_free(b);
    return status;
}

static char scratch[] = "/tmp/gpud-onnx-XXXXXX";

int enter_scratch_folder(void **state)
{
    return mkdtemp(scratch) ? chdir(scratch) : -1;
}

static int remove_entry(const char *path, const struct stat *info, int type, struct FTW *walk)
{
    return remove(path);
}

int remove_scratch_folder(void **state)
{
    return nftw(scratch, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
}
