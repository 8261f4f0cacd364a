#include "onnx/operators.h"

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

void operators_describe(struct text *out)
{
    text_printf(out, "| Family | Operators | Limits |\n|---|---|---|\n");
    for (size_t i = 0; i < ARRAY_LEN(families); i++) {
        text_printf(out, "| %s |", families[i].title);
        for (const struct op_def *op = families[i].ops; op->name; op++)
            text_printf(out, " %s%s", op->name, op[1].name ? "," : " |");
        for (const struct op_def *op = families[i].ops; op->name; op++)
            if (op->limits)
                text_printf(out, " %s: %s.", op->name, op->limits);
        text_printf(out, " |\n");
    }
}
