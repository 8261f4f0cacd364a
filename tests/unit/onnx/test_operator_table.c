/* The manual ends with the table of operators. With --write, this program renews it. */
#include <stdio.h>
#include <string.h>

#include "onnx/operators.h"
#include "tests/unit/unit.h"

#define TABLE_START "| Family |"

static bool renews;

static void the_manual_lists_todays_operators(void **state)
{
    static char manual[64 * KIB];
    FILE *file = fopen(MANUAL_PATH, "r");
    assert_non_null(file);
    assert_true(fread(manual, 1, sizeof manual - 1, file) > 0 && feof(file));
    fclose(file);
    const char *table = strstr(manual, TABLE_START);
    assert_non_null(table);

    struct text fresh = {0};
    text_printf(&fresh, "%.*s", (int)(table - manual), manual);
    operators_describe(&fresh);
    assert_false(fresh.failed);
    if (renews) {
        file = fopen(MANUAL_PATH, "w");
        assert_non_null(file);
        assert_true(fputs(fresh.chars, file) >= 0 && fclose(file) == 0);
    } else if (strcmp(manual, fresh.chars) != 0) {
        fail_msg("docs/models.md is stale; run build/tests/test_operator_table --write");
    }
    text_free(&fresh);
}

int main(int argc, char **argv)
{
    renews = argc == 2 && strcmp(argv[1], "--write") == 0;
    const struct CMUnitTest tests[] = {cmocka_unit_test(the_manual_lists_todays_operators)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
