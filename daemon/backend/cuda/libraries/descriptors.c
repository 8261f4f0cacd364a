#include "backend/cuda/libraries/descriptors.h"

cudnnBackendDescriptor_t descriptor_make(struct descriptors *d, cudnnBackendDescriptorType_t type,
                                         const struct attribute *attributes, size_t count)
{
    cudnnBackendDescriptor_t made = NULL;
    if (d->error == CUDNN_STATUS_SUCCESS)
        d->error = d->count < MAX_DESCRIPTORS ? cudnnBackendCreateDescriptor(type, &made)
                                              : CUDNN_STATUS_INTERNAL_ERROR;
    if (d->error != CUDNN_STATUS_SUCCESS)
        return NULL;
    d->all[d->count++] = made;
    for (const struct attribute *a = attributes; count && a < attributes + count; a++) {
        if (a->values && d->error == CUDNN_STATUS_SUCCESS)
            d->error = cudnnBackendSetAttribute(made, a->name, a->type, a->count, a->values);
    }
    if (count && d->error == CUDNN_STATUS_SUCCESS)
        d->error = cudnnBackendFinalize(made);
    return d->error == CUDNN_STATUS_SUCCESS ? made : NULL;
}

void descriptors_free(struct descriptors *d, int kept)
{
    while (d->count > kept)
        cudnnBackendDestroyDescriptor(d->all[--d->count]);
}
