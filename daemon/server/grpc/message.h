/* message.h: protobuf messages as gRPC frames them, and messages made from JSON.
 *
 * Thread: any.
 */
#pragma once

#include <jansson.h>
#include <protobuf-c/protobuf-c.h>

#include "server/oip/blob.h"

/* Before each message: 1 if it is compressed, and its length in four big-endian bytes. */
#define PREFIX_BYTES 5

size_t prefix_length(const unsigned char prefix[PREFIX_BYTES]);

/* Appends it, with its prefix. */
gpud_status message_pack(const ProtobufCMessage *message, struct blob *out, gpud_error *err);

/* The same for an object, whose members go to the fields of the same names, if there are any. */
gpud_status message_pack_json(const ProtobufCMessageDescriptor *type, json_t *object,
                              struct blob *out, gpud_error *err);
