/* External data, in a temporary folder that also holds a decoy outside the model's own. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "tests/unit/unit.h"
#include "wire.h"

#define EXTERNAL(name) WEIGHT(name, "1:2 2:1 14:1 13{1'location' 2'%s'} %s")
#define ENTRY(key, value) "13{1'" key "' 2'" value "'}"

static const float weights[] = {1, 2, 3, 4};

static void write_model(const char *path, const char *location, const char *entries)
{
    struct text t = {0};
    text_printf(&t, MODEL(OUTPUT("w", PAIR) EXTERNAL("w")), location, entries);
    wire_write(path, t.chars);
    text_free(&t);
}

static int lay_out_files(void **state)
{
    static const char *const folders[] = {"m",        "m/sub",  "m2",        "blobs",
                                          "snapshot", "volume", "volume/..1"};
    static const char *const data[] = {"m/data",  "m/sub/data", "decoy",
                                       "m2/data", "blobs/b",    "volume/..1/data"};
    static const char *const links[][2] = {
        {"m/alias", "sub/data"},
        {"m/escape", "../decoy"},
        {"m/up", ".."},
        {"m/sibling", "../m2/data"},
        {"m/loop", "loop"},
        {"linked", "m"},
        {"m2/elsewhere.onnx", "../m/model.onnx"},
        {"snapshot/model.onnx", "../blobs/a"},
        {"snapshot/data", "../blobs/b"},
        {"snapshot/escape", "../decoy"},
        {"volume/..data", "..1"},
        {"volume/model.onnx", "..data/model.onnx"},
        {"volume/data", "..data/data"},
    };
    assert_int_equal(enter_scratch_folder(state), 0);
    for (size_t i = 0; i < ARRAY_LEN(folders); i++)
        assert_int_equal(mkdir(folders[i], 0700), 0);
    for (size_t i = 0; i < ARRAY_LEN(data); i++)
        write_file(data[i], weights, sizeof weights);
    for (size_t i = 0; i < ARRAY_LEN(links); i++)
        assert_int_equal(symlink(links[i][1], links[i][0]), 0);
    return mkfifo("m/fifo", 0600);
}

static void data_in_the_models_folder_is_read(void **state)
{
    static const struct {
        const char *path, *location, *entries;
        double first;
    } cases[] = {
        {"m/model.onnx", "data", "", 1},
        {"m/model.onnx", "./sub//data", ENTRY("offset", "8") ENTRY("length", "8"), 3},
        {"m/model.onnx", "alias", ENTRY("offset", "4") ENTRY("checksum", "0"), 2},
        {"linked/model.onnx", "data", "", 1},
        {"m2/elsewhere.onnx", "sub/data", "", 1},
        {"snapshot/model.onnx", "data", "", 1},
        {"volume/model.onnx", "data", "", 1},
        {"here.onnx", "m/data", "", 1},
    };
    for (size_t i = 0; i < ARRAY_LEN(cases); i++) {
        write_model(cases[i].path, cases[i].location, cases[i].entries);
        struct onnx_model *model = NULL;
        gpud_error err = {0};
        double results[2] = {0};
        if (onnx_load(cases[i].path, &model, &err) != GPUD_OK ||
            evaluate(model, results, &err) != GPUD_OK || results[0] != cases[i].first)
            fail_msg("%s, %s: %g; %s", cases[i].path, cases[i].location, results[0], err.message);
        onnx_free(model);
    }
}

static void expect_refusal(const char *path, gpud_status expected, const char *message)
{
    struct onnx_model *model = NULL;
    gpud_error err = {0};
    if (onnx_load(path, &model, &err) != expected || !strstr(err.message, message))
        fail_msg("expected \"%s\", got \"%s\"", message, err.message);
}

static void any_other_data_is_refused(void **state)
{
    char *absolute = realpath("decoy", NULL);
    const struct {
        const char *location, *entries, *message;
    } cases[] = {
        {"../decoy", "", "initializer 'w': external data '../decoy' is outside the model's folder"},
        {"sub/../../decoy", "", "'sub/../../decoy' is outside"},
        {"../missing", "", "'../missing' is outside"},
        {absolute, "", "/decoy' is outside"},
        {"escape", "", "'escape' is outside"},
        {"up/decoy", "", "'up/decoy' is outside"},
        {"sibling", "", "'sibling' is outside"},
        {"loop", "", "cannot read 'loop'"},
        {"missing", "", "cannot read 'missing'"},
        {"fifo", "", "'fifo' is not a regular file"},
        {"sub", "", "'sub' is not a regular file"},
        {"", "", "has no location"},
        {"data", ENTRY("offset", "9"), "'data' has 16 bytes; expected 8 at offset 9"},
        {"data", ENTRY("offset", "18446744073709551615"), "'data' has 16 bytes"},
        {"data", ENTRY("offset", "-8"), "offset is '-8'"},
        {"data", ENTRY("length", "99999999999999999999"), "length is '9"},
        {"data", ENTRY("length", "16"), "has 16 bytes; expected 8"},
    };
    for (size_t i = 0; i < ARRAY_LEN(cases); i++) {
        write_model("m/model.onnx", cases[i].location, cases[i].entries);
        expect_refusal("m/model.onnx", GPUD_INVALID, cases[i].message);
    }
    write_model("snapshot/model.onnx", "escape", "");
    expect_refusal("snapshot/model.onnx", GPUD_INVALID, "'escape' is outside");
    free(absolute);
}

static void a_small_data_file_cannot_fill_the_memory(void **state)
{
    struct text t = {0};
    text_printf(&t, "7{");
    for (int i = 0; i < 100; i++)
        text_printf(&t, EXTERNAL("w%d"), i, "data", "");
    text_printf(&t, "}");
    wire_write("m/model.onnx", t.chars);
    expect_refusal("m/model.onnx", GPUD_INVALID, "from external files that hold 16");
    text_free(&t);
}

static void the_model_must_be_a_regular_file(void **state)
{
    expect_refusal("missing.onnx", GPUD_NOT_FOUND, "cannot read 'missing.onnx'");
    expect_refusal("m/fifo", GPUD_INVALID, "is not a regular file");
    expect_refusal("m", GPUD_INVALID, "is not a regular file");
}

static void files_may_be_truncated_after_loading(void **state)
{
    write_file("m/brief", weights, sizeof weights);
    write_model("m/model.onnx", "brief", "");
    struct onnx_model *model;
    assert_int_equal(onnx_load("m/model.onnx", &model, NULL), GPUD_OK);
    assert_int_equal(truncate("m/model.onnx", 0) | truncate("m/brief", 0), 0);
    double results[2];
    assert_int_equal(evaluate(model, results, NULL), GPUD_OK);
    assert_true(results[0] == 1 && results[1] == 2);
    onnx_free(model);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(data_in_the_models_folder_is_read),
        cmocka_unit_test(any_other_data_is_refused),
        cmocka_unit_test(a_small_data_file_cannot_fill_the_memory),
        cmocka_unit_test(the_model_must_be_a_regular_file),
        cmocka_unit_test(files_may_be_truncated_after_loading),
    };
    return cmocka_run_group_tests(tests, lay_out_files, remove_scratch_folder);
}
