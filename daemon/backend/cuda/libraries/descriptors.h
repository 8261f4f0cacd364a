/* descriptors.h: builds cuDNN's descriptors from tables, and frees them together. */
#pragma once

#include <cudnn.h>
#include <stdbool.h>

#include "common/macros.h"

#define MAX_DESCRIPTORS 160

/* After a failure, nothing more is made until `error` is cleared. */
struct descriptors {
    cudnnBackendDescriptor_t all[MAX_DESCRIPTORS];
    int count;
    cudnnStatus_t error;
};

struct attribute {
    cudnnBackendAttributeName_t name;
    cudnnBackendAttributeType_t type;
    int64_t count;
    const void *values; /* NULL: leave it unset. */
};

/* An attribute that is another descriptor. */
#define LINK(name, descriptor)                                              \
    {                                                                       \
        name, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1, (const void *)&(descriptor) \
    }

/* Makes and finalizes one; NULL on failure. */
#define DESCRIBE(d, type, ...)                                        \
    descriptor_make(d, type, (const struct attribute[]){__VA_ARGS__}, \
                    sizeof((const struct attribute[]){__VA_ARGS__}) / sizeof(struct attribute))

/* With no attributes, it is left empty for cuDNN to fill. */
cudnnBackendDescriptor_t descriptor_make(struct descriptors *d, cudnnBackendDescriptorType_t type,
                                         const struct attribute *attributes, size_t count);

/* Frees those made after the first `kept`. */
void descriptors_free(struct descriptors *d, int kept);
