/* onnx_file.h: reads an ONNX file, and puts its external data into it. Thread: any. */
#pragma once

#include "common/error.h"

/* Only data in the model's own folder is read. A file that is malformed is left as it is, for the
 * daemon to say why. The caller frees `*data`, even on failure. */
gpud_status onnx_file_read(const char *path, uint8_t **data, size_t *bytes, gpud_error *err);
