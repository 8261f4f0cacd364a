/* print.h: the report on an ONNX file, as text. */
#pragma once

#include <jansson.h>

void inspection_print(const json_t *report);
