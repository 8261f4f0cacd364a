/* A file of tensors, as gpud-cli reads it: .npy, .npz, JSON or CSV, by its content. */
#include <stdlib.h>
#include <string.h>

#include "cli/files/file.h"
#include "cli/files/npy.h"
#include "fuzz.h"

/* What was read must come back the same from an .npy. */
static void write_and_read(const gpud_tensor *tensor)
{
    char *written = NULL;
    size_t bytes;
    struct tensors again = {0};
    gpud_status status = npy_format(tensor, &written, &bytes, NULL);
    if (status == GPUD_OK)
        status = npy_parse(written, bytes, NULL, &again, NULL);
    REQUIRE(status == GPUD_OK || status == GPUD_NO_MEMORY);
    if (status == GPUD_OK)
        REQUIRE(again.items->bytes == tensor->bytes &&
                memcmp(again.items->data, tensor->data, tensor->bytes) == 0);
    tensors_free(&again);
    free(written);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes)
{
    struct tensor_file file;
    gpud_error err;
    gpud_status status = file_read(fuzz_file("tensors", data, bytes), &file, &err);
    for (size_t i = 0; status == GPUD_OK && i < file.tensors.count; i++)
        write_and_read(&file.tensors.items[i]);
    tensors_free(&file.tensors);
    return 0;
}
