/* wire.h: writes ONNX files, well-formed or not, from a notation for protobuf's fields.
 *
 * A field is its number and then  :integer  or  ~float  or  'text'  or  <hex bytes>  or
 *  {fields}. */
#pragma once

#include "onnx/onnx.h"

#define MODEL(graph) "7{" graph "}" OPSET(8, "", 17)
#define OPSET(field, domain, version) #field "{1'" domain "' 2:" #version "}"
#define FUNCTION(name, body) "25{1'" name "' 10'local' 4'in' 5'out'" body "}"

#define NODE(op, fields) "1{4'" op "'" fields "}"
#define BODY_NODE(op, fields) "7{4'" op "'" fields "}"
#define LOCAL "7'local'"
#define IN(name) "1'" name "'"
#define OUT(name) "2'" name "'"
#define ATTRIBUTE(name, fields) "5{1'" name "'" fields "}"

#define FLOATS(sizes) "2{1{1:1 2{" sizes "}}}"
#define SIZE(size) "1{1:" #size "}"
#define INPUT(name, type) "11{1'" name "'" type "}"
#define OUTPUT(name, type) "12{1'" name "'" type "}"
#define WEIGHT(name, fields) "5{8'" name "'" fields "}"

/* A vector of two floats goes in as x and comes out as y. */
#define PAIR FLOATS(SIZE(2))
#define X_TO_Y(graph) MODEL(INPUT("x", PAIR) graph OUTPUT("y", PAIR))

/* The caller frees the bytes. */
uint8_t *wire_encode(const char *notation, size_t *bytes);

void write_file(const char *path, const void *data, size_t bytes);
void wire_write(const char *path, const char *notation);

/* Lowers a model that has one output, with {1, -2} for an input, and gives its two elements. */
gpud_status evaluate(const struct onnx_model *model, double results[2], gpud_error *err);

/* A group's fixtures: they enter a new temporary folder, and remove it. */
int enter_scratch_folder(void **state);
int remove_scratch_folder(void **state);
