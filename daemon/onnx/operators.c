#include "onnx/operators.h"

#include <ctype.h>
#include <string.h>

static const struct family {
    const struct op_def *ops;
    const char *domain, *title;
} families[] = {
#define X(name, domain, title) {name##_ops, domain, title},
    OP_FAMILIES(X)
#undef X
};

const struct op_def *operators_find(const char *domain, const char *name)
{
    for (size_t i = 0; i < ARRAY_LEN(families); i++)
        for (const struct op_def *op = families[i].ops; op->name; op++)
            if (strcmp(op->name, name) == 0 && strcmp(families[i].domain, domain) == 0)
                return op;
    return NULL;
}

/* Neighbours with the same limits share one sentence. */
static void describe_limits(const struct op_def *op, struct text *out)
{
    for (; op->name; op++) {
        if (!op->limits)
            continue;
        if (op[1].limits && strcmp(op[1].limits, op->limits) == 0)
            text_printf(out, " %s,", op->name);
        else
            text_printf(out, " %s: %c%s.", op->name, tolower(op->limits[0]), op->limits + 1);
    }
}

void operators_describe(struct text *out)
{
    text_printf(out, "| Family | Operators | Limits |\n|---|---|---|\n");
    for (size_t i = 0; i < ARRAY_LEN(families); i++) {
        text_printf(out, "| %s |", families[i].title);
        for (const struct op_def *op = families[i].ops; op->name; op++)
            text_printf(out, " %s%s", op->name, op[1].name ? "," : " |");
        describe_limits(families[i].ops, out);
        text_printf(out, " |\n");
    }
}
