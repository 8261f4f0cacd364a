/* A file of tensors, as gpud-cli reads it: .npy, .npz, JSON or CSV, by its content. */
#include <string.h>

#include "cli/files/file.h"
#include "fuzz.h"

/* What was read must come back the same from an .npy. */
static void write_and_read(const gpud_tensor *tensor)
{
    const char *path = fuzz_file("again.npy", "", 0);
    struct tensors again = {0};
    gpud_status status = file_write(path, tensor, 1, NULL);
    if (status == GPUD_OK)
        status = file_read(path, &again, NULL);
    REQUIRE(status == GPUD_OK || status == GPUD_NO_MEMORY);
    if (status == GPUD_OK)
        REQUIRE(again.items->bytes == tensor->bytes &&
                memcmp(again.items->data, tensor->data, tensor->bytes) == 0);
    tensors_free(&again);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes)
{
    struct tensors tensors = {0};
    gpud_error err;
    gpud_status status = file_read(fuzz_file("tensors", data, bytes), &tensors, &err);
    for (size_t i = 0; status == GPUD_OK && i < tensors.count; i++)
        write_and_read(&tensors.items[i]);
    tensors_free(&tensors);
    return 0;
}
