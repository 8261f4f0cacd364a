/* remedies.h: what to do about a refusal. Thread: any. */
#pragma once

/* `op` is the operator's name, or NULL for an input or an output. `what` is as in struct lack.
 * Always gives some advice. */
const char *remedy_for(const char *op, const char *what);
