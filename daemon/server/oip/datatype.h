/* datatype.h: the protocol's names for element types. Thread: any. */
#pragma once

#include "common/error.h"

/* Such as "FP32". */
const char *datatype_name(gpud_dtype dtype);

gpud_status datatype_parse(const char *name, gpud_dtype *dtype, gpud_error *err);
