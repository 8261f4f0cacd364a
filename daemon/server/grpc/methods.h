/* methods.h: which method does what. Thread: the loop. */
#pragma once

#include "server/grpc/stream.h"
#include "server/oip/describe.h"

/* Settles the turn, now or later. It may take the message. */
typedef void method_function(struct turn *turn, struct blob *message, enum encoding encoding);

struct method {
    const char *path;
    enum right right;
    method_function *run;

    /* For the methods that only answer a question. */
    describe_function *describe;
    const ProtobufCMessageDescriptor *answer;
    const char *wrapper; /* The field of `answer` that holds the description, if it is not all. */

    bool takes_tensors, streams;
};

/* NULL for a method that gpud lacks. */
const struct method *methods_find(const char *path);

method_function method_infer; /* infer.c */
