/* numbers.h: collects the numbers of a text file, whose type is known only at the end.
 *
 * They make an int64 tensor if all are integers, so that large ones stay exact, and otherwise a
 * float64 one. A zeroed struct is empty. A failed allocation is reported
 * by numbers_to_tensor(). */
#pragma once

#include "cli/files/tensors.h"

struct numbers {
    void *data;
    size_t count, capacity;
    bool floats, failed;
};

void numbers_add_int(struct numbers *numbers, int64_t value);
void numbers_add_float(struct numbers *numbers, double value);

/* `shape` holds as many elements as were added. */
gpud_status numbers_to_tensor(const struct numbers *numbers, const char *name,
                              const struct shape *shape, struct tensors *list, gpud_error *err);

void numbers_free(struct numbers *numbers);
