/* The parts of the API that need no client. */
#include <stdlib.h>

#include "common/dtype.h"
#include "common/error.h"

const char *gpud_status_name(gpud_status status)
{
    return status_name(status);
}

const char *gpud_version(void)
{
    return GPUD_VERSION;
}

const char *gpud_dtype_name(gpud_dtype dtype)
{
    return dtype_name(dtype);
}

size_t gpud_dtype_size(gpud_dtype dtype)
{
    return dtype_size(dtype);
}

void gpud_free(void *memory)
{
    free(memory);
}
