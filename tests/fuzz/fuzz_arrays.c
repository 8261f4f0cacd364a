/* The JSON of an inference over HTTP, whose arrays gpud reads without jansson. The first two bytes
 * are the type, or GPUD_NO_DTYPE for strings, and the count of elements. */
#include <stdlib.h>
#include <string.h>

#include "common/dtype.h"
#include "fuzz.h"
#include "server/http/arrays.h"

static struct budget budget = {.user = "the fuzzer", .limit_bytes = MIB};

/* What was read must come back the same from its own text. */
static void write_and_read(gpud_dtype dtype, void *elements, size_t count)
{
    struct blob first = {&budget, MIB}, second = first;
    REQUIRE(array_write(&first, dtype, elements, count, NULL) == GPUD_OK);
    REQUIRE(array_read(first.data, first.data + first.bytes, dtype, elements, count, NULL) ==
            GPUD_OK);
    REQUIRE(array_write(&second, dtype, elements, count, NULL) == GPUD_OK);
    REQUIRE(first.bytes == second.bytes && memcmp(first.data, second.data, first.bytes) == 0);
    blob_free(&first);
    blob_free(&second);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes)
{
    if (bytes < 2 || (data[0] != GPUD_NO_DTYPE && dtype_size(data[0]) == 0))
        return 0;
    const char *json = (const char *)data + 2, *end = (const char *)data + bytes;
    gpud_dtype dtype = data[0];
    gpud_dtype stored = dtype == GPUD_NO_DTYPE ? GPUD_INT64 : dtype;
    size_t count = data[1];
    gpud_error err;
    struct blob outline = {&budget, MIB};
    arrays_set_aside(json, bytes - 2, &outline, &err);
    blob_free(&outline);

    /* A client can write a stand-in of its own, so an array may be said to start anywhere. */
    void *elements = malloc(count * dtype_size(stored) + 1);
    for (const char *at = json; elements && at < end && at < json + 64; at++) {
        if (array_read(at, end, dtype, elements, count, &err) == GPUD_OK)
            write_and_read(stored, elements, count);
    }
    free(elements);
    return 0;
}
