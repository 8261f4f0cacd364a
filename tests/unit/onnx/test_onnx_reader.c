#include <stdlib.h>
#include <string.h>

#include "tests/unit/unit.h"
#include "wire.h"

#define PATH "model.onnx"
#define RELU NODE("Relu", IN("x") OUT("y"))
#define ADD_W NODE("Add", IN("x") IN("w") OUT("y"))
#define W(fields) X_TO_Y(WEIGHT("w", fields) ADD_W)
#define CAST_W(fields) \
    X_TO_Y(WEIGHT("w", "1:2 " fields) NODE("Cast", IN("w") OUT("y") ATTRIBUTE("to", "3:1")))
#define BRANCH(name, nodes) ATTRIBUTE(name, "20:5 6{" nodes OUTPUT("r", "") "}")
#define IF(then, otherwise) \
    WEIGHT("c", "2:9 5:1")  \
    NODE("If", IN("c") OUT("y") BRANCH("then_branch", then) BRANCH("else_branch", otherwise))
#define CALL(name, fields) NODE(name, fields LOCAL IN("x") OUT("y"))
#define LEAKY BODY_NODE("LeakyRelu", IN("in") OUT("out") ATTRIBUTE("alpha", "21'slope'"))

/* Uses a function, an attribute reference, a branch, a capture and both kinds of tensor field. */
static const char everything[] =
    X_TO_Y(IF(NODE("Add", IN("t") IN("w") OUT("r")), NODE("Neg", IN("x") OUT("r")))
               NODE("f", LOCAL IN("x") OUT("t") ATTRIBUTE("slope", "20:1 2~0.5"))
                   WEIGHT("w", "1:2 2:1 9<0000803f00000040>")) FUNCTION("f", LEAKY);

/* The linker sends allocations here. The one that this count reaches 0 at fails. */
static long allocations_left = -1;

/* NOLINTBEGIN(bugprone-reserved-identifier) */
void *__real_malloc(size_t bytes);
void *__real_calloc(size_t count, size_t bytes);
void *__wrap_malloc(size_t bytes);
void *__wrap_calloc(size_t count, size_t bytes);

void *__wrap_malloc(size_t bytes)
{
    return allocations_left-- == 0 ? NULL : __real_malloc(bytes);
}

void *__wrap_calloc(size_t count, size_t bytes)
{
    return allocations_left-- == 0 ? NULL : __real_calloc(count, bytes);
}
/* NOLINTEND(bugprone-reserved-identifier) */

static gpud_status run_file(double results[2], gpud_error *err)
{
    struct onnx_model *model = NULL;
    gpud_status status = onnx_load(PATH, &model, err);
    if (status == GPUD_OK)
        status = onnx_check(model, NULL, err);
    if (status == GPUD_OK)
        status = evaluate(model, results, err);
    onnx_free(model);
    return status;
}

static void expect_results(const char *name, const char *notation, double first, double second)
{
    wire_write(PATH, notation);
    gpud_error err = {0};
    double results[2] = {0};
    if (run_file(results, &err) != GPUD_OK || results[0] != first || results[1] != second)
        fail_msg("%s: %g, %g; %s", name, results[0], results[1], err.message);
}

static void expect_refusal(const char *notation, gpud_status expected, const char *message)
{
    wire_write(PATH, notation);
    gpud_error err = {0};
    gpud_status status = run_file((double[2]){0}, &err);
    if (status != expected || !strstr(err.message, message))
        fail_msg("expected \"%s\", got %s: %s", message, status_name(status), err.message);
}

struct refusal {
    const char *message, *notation;
};

static void every_form_of_a_valid_file_is_read(void **state)
{
    static const struct {
        const char *name, *notation;
        double first, second;
    } cases[] = {
        {"raw data", W("1:2 2:1 9<0000803f00000040>"), 2, 0},
        {"packed floats", W("1<02> 2:1 4<0000803f00000040>"), 2, 0},
        {"unpacked floats", W("1:2 2:1 4~1 4~2"), 2, 0},
        {"int8 in int32", CAST_W("2:3 5:-3 5:127"), -3, 127},
        {"float16 bits in int32", CAST_W("2:10 5:15360 5:49152"), 1, -2},
        {"uint32 in uint64", CAST_W("2:12 11:7 11:2147483648"), 7, 2147483648},
        {"int64", CAST_W("2:7 7:-5 7:6"), -5, 6},
        {"float64", CAST_W("2:11 10<000000000000f03f0000000000000040>"), 1, 2},
        {"any true byte", CAST_W("2:9 9<00ff>"), 0, 1},
        {"initializer as input", X_TO_Y(INPUT("w", PAIR) WEIGHT("w", "1:2 2:1 4~1 4~2") ADD_W), 2,
         0},
        {"unused string initializer", X_TO_Y(WEIGHT("s", "2:8 6'a'") RELU), 1, 0},
        {"unsorted", X_TO_Y(NODE("Neg", IN("t") OUT("y")) NODE("Abs", IN("x") OUT("t"))), -1, -2},
        {"odd names",
         X_TO_Y(NODE("Abs", IN("x") OUT("%s/ü:0 ")) NODE("Neg", IN("%s/ü:0 ") OUT("y"))), -1, -2},
        {"unused node that cannot run",
         X_TO_Y(NODE("MatMul", IN("x") IN("w") OUT("t")) WEIGHT("w", "2:1 4~1") RELU), 1, 0},
        {"input left out",
         X_TO_Y(WEIGHT("w", "2:1 4~0") NODE("Clip", IN("x") IN("") IN("w") OUT("y"))), 0, -2},
        {"output is the input", MODEL(INPUT("x", PAIR) OUTPUT("x", PAIR)), 1, -2},
        {"wrong declared output shape", MODEL(INPUT("x", PAIR) OUTPUT("y", FLOATS(SIZE(9))) RELU),
         1, 0},
        {"untyped attribute", X_TO_Y(NODE("LeakyRelu", IN("x") OUT("y") ATTRIBUTE("alpha", "2~2"))),
         1, -4},
        {"domain by name",
         "7{" INPUT("x", PAIR) OUTPUT("y", PAIR) RELU "}" OPSET(8, "ai.onnx", 6)
             OPSET(8, "unused", 99),
         1, 0},
        {"default of a function", X_TO_Y(CALL("f", "")) FUNCTION("f", LEAKY "11{1'slope' 2~3}"), 1,
         -6},
        {"reference passed on",
         X_TO_Y(CALL("g", ATTRIBUTE("a", "2~4"))) FUNCTION("f", LEAKY)
             FUNCTION("g", BODY_NODE("f", LOCAL IN("in") OUT("out") ATTRIBUTE("slope", "21'a'"))),
         1, -8},
        {"overload",
         X_TO_Y(CALL("f", "8'two'")) FUNCTION("f", LEAKY)
             FUNCTION("f", "13'two'" BODY_NODE("Neg", IN("in") OUT("out"))),
         -1, 2},
        {"everything", everything, 2, 1},
    };
    for (size_t i = 0; i < ARRAY_LEN(cases); i++)
        expect_results(cases[i].name, cases[i].notation, cases[i].first, cases[i].second);
}

static void malformed_graphs_are_invalid_and_say_where(void **state)
{
    static const struct refusal cases[] = {
        {"it has no graph", ""},
        {"cannot be decoded", "7'not a graph'"},
        {"the model has no outputs", MODEL("")},
        {"nothing defines 'y'", X_TO_Y("")},
        {"node 'n' (Relu): nothing defines 'z'", X_TO_Y(NODE("Relu", "3'n'" IN("z") OUT("y")))},
        {"node 'y' (Relu): it is part of a cycle", X_TO_Y(NODE("Relu", IN("y") OUT("y")))},
        {"(Abs): it is part of a cycle",
         X_TO_Y(RELU NODE("Neg", IN("a") OUT("b")) NODE("Abs", IN("b") OUT("a")))},
        {"(If): it is part of a cycle",
         X_TO_Y(IF(NODE("Neg", IN("y") OUT("r")), NODE("Neg", IN("x") OUT("r"))))},
        {"node 'y' (Relu): the name 'y' is defined twice", X_TO_Y(RELU RELU)},
        {"the name 'x' is defined twice", X_TO_Y(INPUT("x", PAIR) RELU)},
        {"initializer 'w': the name 'w' is defined twice",
         X_TO_Y(WEIGHT("w", "2:1 4~1") WEIGHT("w", "2:1 4~1") ADD_W)},
        {"initializer 'w': it has 4 bytes; expected 8", W("1:2 2:1 9<0000803f>")},
        {"initializer 'w': it has 8 bytes; expected 4", W("2:1 9<0000803f0000803f>")},
        {"initializer 'w': it has 1 elements; expected 2", W("1:2 2:1 4~1")},
        {"initializer 'w': it has 0 elements; expected 1099511627776", W("1:1099511627776 2:1")},
        {"initializer 'w': axis 1 has the negative size -1", W("1:2 1:-1 2:1")},
        {"is too large", W("1:4611686018427387904 1:4 2:1")},
        {"is too large", W("1:4611686018427387904 1:0 1:4 2:1")},
        {"it has 13 axes", W("1<01010101010101010101010101> 2:1 4~1")},
        {"input 'x': axis 0 has the negative size -2",
         MODEL(INPUT("x", FLOATS(SIZE(-2))) OUTPUT("y", PAIR) RELU)},
        {"input 'x': shape",
         MODEL(INPUT("x", FLOATS(SIZE(4294967296) SIZE(4294967296))) OUTPUT("y", PAIR) RELU)},
        {"input 'x': it has 9 axes",
         MODEL(INPUT("x", FLOATS("1{}1{}1{}1{}1{}1{}1{}1{}1{}")) OUTPUT("y", PAIR) RELU)},
        {"input 'x' has no type", MODEL(INPUT("x", "") OUTPUT("y", PAIR) RELU)},
        {"(Add): input 1 is missing", X_TO_Y(NODE("Add", IN("x") IN("") OUT("y")))},
        {"(Relu): it has 2 inputs", X_TO_Y(NODE("Relu", IN("x") IN("x") OUT("y")))},
        {"(Relu): it has 2 outputs", X_TO_Y(NODE("Relu", IN("x") OUT("y") OUT("z")))},
        {"(Elu): attribute 'alpha' is given twice",
         X_TO_Y(NODE("Elu", IN("x") OUT("y") ATTRIBUTE("alpha", "2~1") ATTRIBUTE("alpha", "2~2")))},
        {"(Elu): attribute 'alpha' is an integer; expected a float",
         X_TO_Y(NODE("Elu", IN("x") OUT("y") ATTRIBUTE("alpha", "3:1")))},
        {"(Concat): attribute 'axis' is missing", X_TO_Y(NODE("Concat", IN("x") OUT("y")))},
        {"output 'y' is declared as float32, but is computed as bool",
         X_TO_Y(NODE("IsNaN", IN("x") OUT("y")))},
        {"a function calls itself",
         X_TO_Y(CALL("f", "")) FUNCTION("f", BODY_NODE("f", LOCAL IN("in") OUT("out")))},
        {"the function 'f' is defined twice",
         X_TO_Y(RELU) FUNCTION("f", LEAKY) FUNCTION("f", LEAKY)},
        {"it has 2 inputs and 1 outputs; the function has 1 and 1",
         X_TO_Y(CALL("f", IN("x"))) FUNCTION("f", LEAKY)},
        {"(Neg) in node 'y' (f): nothing defines 'x'",
         X_TO_Y(CALL("f", "")) FUNCTION("f", BODY_NODE("Neg", IN("x") OUT("out")))},
    };
    for (size_t i = 0; i < ARRAY_LEN(cases); i++)
        expect_refusal(cases[i].notation, GPUD_INVALID, cases[i].message);
}

static void what_gpud_lacks_is_refused_by_name(void **state)
{
    static const struct refusal cases[] = {
        {"node 'y' (ImageDecoder): the operator ImageDecoder of ai.onnx is not supported",
         X_TO_Y(NODE("ImageDecoder", IN("x") OUT("y")))},
        {"the operator Relu of local", X_TO_Y(CALL("Relu", ""))},
        {"(Relu): opset 99 of ai.onnx", X_TO_Y(RELU) OPSET(8, "", 99)},
        {"(Relu): opset 0 of ai.onnx", "7{" INPUT("x", PAIR) OUTPUT("y", PAIR) RELU "}"},
        {"(Relu): the attribute 'gain'",
         X_TO_Y(NODE("Relu", IN("x") OUT("y") ATTRIBUTE("gain", "2~2")))},
        {"(Cast): the type complex64",
         X_TO_Y(NODE("Cast", IN("x") OUT("y") ATTRIBUTE("to", "3:14")))},
        {"(Add): the type int4", W("1:2 2:22 9<00>")},
        {"(Add): an unknown element type", W("2:-7")},
        {"(Add): a sparse tensor", X_TO_Y("15{1{8'w'}}" ADD_W)},
        {"(Relu): the type string", MODEL(INPUT("x", "2{1{1:8}}") OUTPUT("y", PAIR) RELU)},
        {"output 'y': a sequence", MODEL(INPUT("x", PAIR) OUTPUT("y", "2{4{}}") RELU)},
    };
    for (size_t i = 0; i < ARRAY_LEN(cases); i++)
        expect_refusal(cases[i].notation, GPUD_UNSUPPORTED, cases[i].message);
}

static void every_unsupported_node_is_listed_at_once(void **state)
{
    wire_write(PATH, X_TO_Y(NODE("A", OUT("a")) NODE("B", OUT("b")) NODE("C", OUT("c"))
                                NODE("E", OUT("y") BRANCH("body", NODE("D", IN("x") OUT("r"))))));
    struct onnx_model *model;
    struct text all = {0};
    gpud_error err;
    assert_int_equal(onnx_load(PATH, &model, &err), GPUD_OK);
    assert_int_equal(onnx_check(model, &all, &err), GPUD_UNSUPPORTED);
    assert_non_null(strstr(err.message, "; and 1 more"));
    assert_string_equal(all.chars, "node 'a' (A): the operator A of ai.onnx is not supported\n"
                                   "node 'b' (B): the operator B of ai.onnx is not supported\n"
                                   "node 'c' (C): the operator C of ai.onnx is not supported\n"
                                   "node 'r' (D): the operator D of ai.onnx is not supported\n"
                                   "node 'y' (E): the operator E of ai.onnx is not supported\n");
    text_free(&all);
    onnx_free(model);
}

static void the_signature_and_the_summary_describe_the_file(void **state)
{
    wire_write(PATH,
               "2'maker' 3'1.5'" OPSET(8, "ai.onnx.ml", 1) MODEL(
                   INPUT("w", PAIR) INPUT("x", FLOATS("1{2'batch'} 1{} 1{1:-1}" SIZE(2))) OUTPUT(
                       "map", "2{4{}}") OUTPUT("y", "2{1{1:1}}") WEIGHT("w", "1:2 2:1 4~1 4~2")
                       ADD_W NODE("ZipMap", "7'ai.onnx.ml'" IN("y") OUT("map")
                                                ATTRIBUTE("classlabels_strings", "9'a' 9'b'"))));
    struct onnx_model *model;
    assert_int_equal(onnx_load(PATH, &model, NULL), GPUD_OK);
    assert_int_equal(onnx_check(model, NULL, NULL), GPUD_OK);
    const struct signature *signature = &onnx_source(model)->signature;
    assert_int_equal(signature->input_count, 1);
    assert_string_equal(port_label(&signature->inputs[0]).chars, "float32 [batch, ?, ?, 2]");
    assert_string_equal(port_label(&signature->outputs[0]).chars, "float32 [?, 2]");
    assert_true(signature->outputs[1].any_rank);

    struct onnx_summary summary = onnx_summarize(model);
    assert_string_equal(summary.producer, "maker 1.5");
    assert_int_equal(summary.opset, 17);
    assert_int_equal(summary.node_count, 2);
    assert_int_equal(summary.parameter_count, 2);
    assert_int_equal(summary.parameter_bytes, 8);
    onnx_free(model);
}

static void repeat(struct text *t, const char *piece, int count)
{
    for (int i = 0; i < count; i++)
        text_printf(t, "%s", piece);
}

static void deep_nesting_is_refused(void **state)
{
    struct text t = {0};
    text_printf(&t, "7{");
    repeat(&t, "1{4'If' 5{1'then_branch' 6{", 1000);
    repeat(&t, "}}}", 1000);
    text_printf(&t, "}");
    expect_refusal(t.chars, GPUD_INVALID, "nest more than 32 deep");
    text_free(&t);
}

static void functions_cannot_expand_without_bound(void **state)
{
    struct text t = {0};
    text_printf(&t, X_TO_Y(CALL("f30", "")) FUNCTION("f0", LEAKY));
    for (int i = 1; i <= 30; i++)
        text_printf(&t,
                    FUNCTION("f%d", BODY_NODE("f%d", LOCAL IN("in") OUT("t"))
                                        BODY_NODE("f%d", LOCAL IN("t") OUT("out"))),
                    i, i - 1, i - 1);
    expect_refusal(t.chars, GPUD_INVALID, "functions expand too far");
    text_free(&t);
}

static void decoding_cannot_inflate_without_bound(void **state)
{
    struct text t = {0};
    text_printf(&t, "7{");
    repeat(&t, "5''", 400000);
    text_printf(&t, "}");
    expect_refusal(t.chars, GPUD_INVALID, "decoding takes too much memory");
    text_free(&t);
}

static void a_long_chain_in_reverse_needs_no_deep_stack(void **state)
{
    struct text t = {0};
    text_printf(&t, OPSET(8, "", 17) "7{" INPUT("100000", PAIR) OUTPUT("0", PAIR));
    for (int i = 0; i < 100000; i++)
        text_printf(&t, NODE("Identity", IN("%d") OUT("%d")), i + 1, i);
    text_printf(&t, "}");
    expect_results("chain", t.chars, 1, -2);
    text_free(&t);
}

static void a_damaged_file_gives_an_answer_or_a_message(void **state)
{
    size_t bytes, refused = 0;
    uint8_t *data = wire_encode(everything, &bytes);
    for (size_t at = 0; at < bytes; at++) {
        for (int bit = 0; bit <= 8; bit++) {
            uint8_t flip = (uint8_t)(1 << bit); /* After the eight bits, it cuts the file short. */
            data[at] ^= flip;
            write_file(PATH, data, flip ? bytes : at);
            data[at] ^= flip;
            gpud_error err = {0};
            gpud_status status = run_file((double[2]){0}, &err);
            assert_true(status == GPUD_OK || status == GPUD_INVALID || status == GPUD_UNSUPPORTED);
            assert_true(status == GPUD_OK || err.message[0]);
            refused += status != GPUD_OK;
        }
    }
    assert_true(refused > bytes);
    free(data);
}

static void any_allocation_may_fail(void **state)
{
    wire_write(PATH, everything);
    for (long n = 0;; n++) {
        gpud_error err = {0};
        allocations_left = n;
        gpud_status status = run_file((double[2]){0}, &err);
        bool failed = allocations_left < 0;
        allocations_left = -1;
        if (status != (failed ? GPUD_NO_MEMORY : GPUD_OK))
            fail_msg("allocation %ld: %s: %s", n, status_name(status), err.message);
        if (!failed) {
            assert_true(n > 10);
            break;
        }
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_form_of_a_valid_file_is_read),
        cmocka_unit_test(malformed_graphs_are_invalid_and_say_where),
        cmocka_unit_test(what_gpud_lacks_is_refused_by_name),
        cmocka_unit_test(every_unsupported_node_is_listed_at_once),
        cmocka_unit_test(the_signature_and_the_summary_describe_the_file),
        cmocka_unit_test(deep_nesting_is_refused),
        cmocka_unit_test(functions_cannot_expand_without_bound),
        cmocka_unit_test(decoding_cannot_inflate_without_bound),
        cmocka_unit_test(a_long_chain_in_reverse_needs_no_deep_stack),
        cmocka_unit_test(a_damaged_file_gives_an_answer_or_a_message),
        cmocka_unit_test(any_allocation_may_fail),
    };
    return cmocka_run_group_tests(tests, enter_scratch_folder, remove_scratch_folder);
}
