/* classify.h: the classification extension, which answers with an output's highest elements as
 * strings of the form VALUE:INDEX[:LABEL].
 *
 * Thread: any that has the call to itself.
 */
#pragma once

#include "server/oip/call.h"

/* Replaces the shape and the span of each output that asks for classes or holds strings. A string
 * is its length, in four bytes, and then its bytes. */
extern const struct call_step classification;
