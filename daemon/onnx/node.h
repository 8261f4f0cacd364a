/* node.h: what an operator's lowering sees of its node, and the row that describes an operator.
 *
 * Thread: that of the builder. Ownership: a node lasts for one call of its lowering; attributes
 * belong to the model, and outlive its plans.
 *
 * Functions that take a builder leave their errors there and return something harmless. A wrong
 * shape or value is GPUD_INVALID; a valid form that gpud lacks is GPUD_UNSUPPORTED.
 */
#pragma once

#include <limits.h>

#include "ir/builder.h"
#include "onnx/narrow.h"

/* ONNX's number for the type, and what its encoders give for an unknown key. */
#define STRING_TYPE 8
#define UNUSED_STRING "_Unused"

/* A tensor that the file holds. `data` is aligned, and as long as the shape says. */
struct tensor {
    gpud_dtype dtype;
    struct shape shape;
    const void *data;
    bool is_weight;                   /* It is no small literal. */
    bool is_string;                   /* Its elements are the codes of strings. */
    const struct narrow_type *narrow; /* The file's type, if `dtype` only holds it; or NULL. */
    _Atomic float *magnitude;         /* As in a value. */
};

/* The numbers are ONNX's. */
enum attribute_type {
    ATTR_FLOAT = 1,
    ATTR_INT = 2,
    ATTR_STRING = 3,
    ATTR_TENSOR = 4,
    ATTR_GRAPH = 5,
    ATTR_FLOATS = 6,
    ATTR_INTS = 7,
    ATTR_STRINGS = 8,
    ATTR_TYPE = 13, /* Its value is not kept. */
};

struct attribute {
    const char *name;
    enum attribute_type type;
    size_t count; /* 1, unless it is a list. */
    union {
        const float *floats;
        const int64_t *ints;
        const char *const *strings;
        const struct tensor *tensor;
        const struct graph *graph;
    };
};

/* The int64 number of the turn, in a Loop whose body is being lowered. */
struct turn_counter {
    const struct value *turn;
    struct value *number;
    const struct turn_counter *outer;
};

/* One lowering of a model. */
struct model_lowering {
    struct value **slots; /* The values so far, by slot number. A nested graph may read them. */
    int64_t pinned_size;  /* If not 0, every computed size is taken to be this. See onnx.c. */
    const struct turn_counter *counter; /* Of the innermost Loop, or NULL. */
    bool has_computed_sizes;
    bool has_counted_branches; /* An If was decided after a count. */
    bool avoids_odd_branches;  /* See control.c. */
};

struct node {
    const struct op_def *op;
    int opset; /* The version of the operator's domain that the model imports. */
    size_t attribute_count;
    const struct attribute *attributes;

    size_t input_count, output_count;
    struct value **inputs;            /* NULL where one is left out. */
    struct value **outputs;           /* Set through node_set_output(). */
    struct slot *const *output_slots; /* See graph.h. */

    /* The types of the first input and of the outputs, where they are narrow; or NULL. */
    const struct narrow_type *narrow_input, *narrow_output;

    bool takes_strings;      /* An input holds the codes of strings. */
    bool quantizes_operands; /* Of an LSTM that stands for a DynamicQuantizeLSTM. */

    /* Inside a branch that runs whether it is taken or not: the bool scalar that says if it is. */
    struct value *taken;
    unsigned deferred_axes; /* See ir/counts.h. */
    struct model_lowering *lowering;
};

/* ---- Operators ---- */

#define VARIADIC INT_MAX

/* A table of these ends with a row of zeros. operators.c lists the tables. */
struct op_def {
    const char *name;
    struct {
        int min, max; /* The first `min` may not be left out. */
    } inputs;
    int outputs;            /* The most; 0 means 1. */
    const char *attributes; /* Every name that it takes in any opset, with spaces between. */

    /* Returns the first output. Without it, that is the input, with `map` applied if it is set. */
    struct value *(*lower)(struct builder *b, const struct node *node);
    enum map_op map; /* Like `variant`, it may also tell apart operators that share a lowering. */
    int variant;
    bool takes_containers; /* Its inputs may be sequences or optional values; see container.h. */

    /* Optional. Called at load on a node that has attributes but no values yet. Returns what gpud
     * lacks for it, such as "do_rotary", or NULL. */
    const char *(*lacks)(const struct node *node);
    const char *limits; /* For the manual's table; may be NULL. */
};

/* Is its operator one of `names`, which have spaces between them? */
bool node_is(const struct node *node, const char *names);

/* Lowers an operator of the default domain on other inputs, with the attributes of `node`. Further
 * outputs go to those of `node`. */
struct value *node_lower_as(struct builder *b, const struct node *node, const char *name,
                            struct value **inputs, size_t count);

/* ---- Inputs and outputs ---- */

/* Fails if the input is left out. */
struct value *node_input(struct builder *b, const struct node *node, size_t index);

/* NULL if it is left out. */
struct value *node_optional(const struct node *node, size_t index);

/* An input that is used as indices. Unlike node_input(), it cannot fault in a branch not taken. */
struct value *node_indices(struct builder *b, const struct node *node, size_t index);

/* Integers that are the attribute `name` in old opsets and an input in later ones, and must be
 * known now. Returns how many there are; 0 if neither is given. */
int node_ints(struct builder *b, const struct node *node, const char *name, size_t index,
              int64_t *out, int capacity);

/* An input of one element that must be known now; 0 on failure. */
int64_t node_int(struct builder *b, const struct node *node, size_t index);

/* An input that lists sizes, which may count rows or be computed. They are not checked yet. */
struct shape node_sizes(struct builder *b, const struct node *node, size_t index);

/* For the outputs after the first. One that the node does not have is dropped. */
void node_set_output(const struct node *node, size_t index, struct value *value);

/* ---- Attributes. One of another type than that asked for is an error. ---- */

/* NULL if the node has none of that name. */
const struct attribute *attr_find(const struct node *node, const char *name);

/* For op_def.lacks: is it there, and anything but the integer 0? */
bool attr_is_set(const struct node *node, const char *name);

/* Fails, and returns false, if it is missing. */
bool attr_require(struct builder *b, const struct node *node, const char *name);

int64_t attr_int(struct builder *b, const struct node *node, const char *name, int64_t fallback);
double attr_float(struct builder *b, const struct node *node, const char *name, double fallback);
const char *attr_string(struct builder *b, const struct node *node, const char *name,
                        const char *fallback);

/* A string's position among `choices`, such as "constant reflect edge"; 0 if it is missing. */
int attr_choice(struct builder *b, const struct node *node, const char *name, const char *choices);

/* The attribute `name`, or else `fallback`, as an axis from 0 to rank - 1. */
int attr_axis(struct builder *b, const struct node *node, const char *name, int64_t fallback,
              int rank);

/* An element type, such as Cast's "to". */
gpud_dtype attr_dtype(struct builder *b, const struct node *node, const char *name,
                      gpud_dtype fallback);

/* A list that is missing has a count of 0. */
const int64_t *attr_ints(struct builder *b, const struct node *node, const char *name,
                         size_t *count);
const float *attr_floats(struct builder *b, const struct node *node, const char *name,
                         size_t *count);
const char *const *attr_strings(struct builder *b, const struct node *node, const char *name,
                                size_t *count);

/* The int64 codes of a string or a list of strings. NULL on failure. */
const int64_t *attr_codes(struct builder *b, const struct attribute *strings);

/* NULL if it is missing. */
const struct tensor *attr_tensor(struct builder *b, const struct node *node, const char *name);
const struct graph *attr_graph(struct builder *b, const struct node *node, const char *name);

/* The position of `word` in a list with spaces between its words, or -1. The list may be NULL. */
int word_position(const char *list, const char *word);
