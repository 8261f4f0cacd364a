#include "../unit.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/text.h"
#include "config/options.h"

#define MAX_WORDS 6

static char folder[] = "/tmp/gpud-config-XXXXXX";

/* The tests run in an empty folder, with a known environment. */
static int enter_folder(void **state)
{
    return !mkdtemp(folder) || chdir(folder) || setenv("HOME", "/home/u", 1) ||
           unsetenv("STATE_DIRECTORY") || unsetenv("CACHE_DIRECTORY") || unsetenv("XDG_CACHE_HOME");
}

static int remove_folder(void **state)
{
    return unlink("a.ini") || rmdir(folder);
}

static void write_ini(const char *bytes, size_t count)
{
    FILE *file = fopen("a.ini", "w");
    assert_non_null(file);
    assert_int_equal(fwrite(bytes, 1, count, file), count);
    assert_int_equal(fclose(file), 0);
}

static const char *or_none(const char *text)
{
    return text ? text : "-";
}

static void write_settings(struct text *out, const struct config *c)
{
    text_printf(out, "|action=%d|models=%s|socket=%s|mode=%o|listen=%s|http=%s|queue=%" PRIu64,
                c->action, or_none(c->models), or_none(c->socket), c->socket_mode,
                or_none(c->listen), or_none(c->http), c->queue_limit);
    text_printf(out, "|log=%d|device=%s|precision=%s|memory=%zu|cache=%s|timeout=%" PRIu64 "|",
                c->log_level, c->device, precision_names[c->precision], c->memory_limit_bytes,
                or_none(c->cache), c->batch_timeout_ms);
    for (size_t i = 0; i < c->model_section_count; i++) {
        const struct model_settings *m = &c->model_sections[i].settings;
        text_printf(out, "%s=%s,%" PRIu64 ",%" PRIu64 "us,%d,%" PRIu32 ",%s|",
                    c->model_sections[i].name, or_none(m->precision), m->max_batch,
                    m->batch_delay_us, m->priority, m->keep_versions, m->warm_up);
    }
}

/* Fails unless the settings, written as "|key=value|", or else the error, hold `expected`. */
static void expect(const char *const *words, const char *expected)
{
    char *argv[MAX_WORDS + 1] = {"gpud"};
    int argc = 1;
    for (; argc <= MAX_WORDS && words[argc - 1]; argc++)
        argv[argc] = (char *)words[argc - 1];

    struct config c;
    struct text got = {0};
    gpud_error err;
    if (config_read(&c, argc, argv, &err) != GPUD_OK)
        text_printf(&got, "%s", err.message);
    else
        write_settings(&got, &c);
    if (!strstr(got.chars, expected))
        fail_msg("expected \"%s\" in \"%s\"", expected, got.chars);
    text_free(&got);
    config_free(&c);
}

static void expect_from_file(const char *bytes, size_t count, const char *expected)
{
    write_ini(bytes, count);
    expect((const char *[]){"--config", "a.ini", NULL}, expected);
}

static void flags_are_read_or_refused(void **state)
{
    static const struct {
        const char *words[MAX_WORDS];
        const char *expected;
    } cases[] = {
        {{NULL},
         "|action=0|models=-|socket=-|mode=660|listen=-|http=-|queue=4096|log=2|device=auto|"
         "precision=fp32|memory=0|cache=/home/u/.cache/gpud|"},
        {{"--models", "m", "--socket=s.sock"}, "|models=m|socket=s.sock|"},
        {{"--models=~/m"}, "|models=/home/u/m|"},
        {{"--models=~"}, "|models=/home/u|"},
        {{"--models", "a", "--models", "b"}, "|models=b|"},
        {{"--listen", "[::1]:0", "--http", "localhost:80"}, "|listen=[::1]:0|http=localhost:80|"},
        {{"--device", "CUDA:1", "--precision", "BF16"}, "|device=cuda:1|precision=bf16|"},
        {{"--device", "cuda:GPU-8f6b2c1a-77"}, "|device=cuda:GPU-8f6b2c1a-77|"},
        {{"--log-level", "debug", "--cache", "/c"}, "|log=3|"},
        {{"--memory-limit", "1.5G"}, "|memory=1610612736|"},
        {{"--memory-limit", "2 GB"}, "|memory=2000000000|"},
        {{"--memory-limit", "3mib"}, "|memory=3145728|"},
        {{"--memory-limit", "1048576"}, "|memory=1048576|"},
        {{"--models=--odd"}, "|models=--odd|"},
        {{"--models", "-m"}, "|models=-m|"},
        {{"--http="}, "|http=-|"},
        {{"-h"}, "|action=1|"},
        {{"--config", "absent.ini", "--help"}, "|action=1|"},
        {{"--version"}, "|action=2|"},

        {{"--model", "m"}, "unknown flag '--model'; the nearest is --models"},
        {{"-models", "m"}, "the nearest is --models"},
        {{"--grpc-s=s"}, "unknown flag '--grpc-s=s'"},
        {{"--h"}, "unknown flag '--h'"},
        {{"--", "--help"}, "unexpected argument '--help'"},
        {{"--frobnicate"}, "gpud --help lists them"},
        {{"--queue-limit", "0"}, "--queue-limit: '0' is not a whole number"},
        {{"m"}, "unexpected argument 'm'"},
        {{"--models"}, "--models needs a value: DIR"},
        {{"--models", "--http", "h:1"}, "--models needs a value"},
        {{"--models", ""}, "--models: the path is empty"},
        {{"--cache", "$HOME/c"}, "--cache: '$HOME/c' would not be expanded"},
        {{"--state=~u/s"}, "would not be expanded"},
        {{"--http", "8000"}, "--http: '8000' is not HOST:PORT"},
        {{"--http", ":8000"}, "is not HOST:PORT"},
        {{"--http", "::1:8000"}, "is not HOST:PORT"},
        {{"--http", "http://h:8000"}, "is not HOST:PORT"},
        {{"--listen", "h:65536"}, "the port '65536' is not a number from 0 to 65535"},
        {{"--precision", "fp61"}, "'fp61' is not one of fp32, tf32, fp16, bf16"},
        {{"--device", "cude"}, "the nearest is 'cuda'"},
        {{"--device", "cuda:-1"}, "neither a GPU's number nor its UUID"},
        {{"--memory-limit", "8"}, "less than 1 MiB; add a unit"},
        {{"--memory-limit", "1,5G"}, "is not a size"},
        {{"--memory-limit", "-1G"}, "is not a size"},
        {{"--memory-limit", "nan"}, "is not a size"},
        {{"--memory-limit", "99999999T"}, "is too large"},
        {{"--config", "absent.ini"}, "absent.ini: No such file"},
        {{"--config", "."}, ".: Is a directory"},
    };
    for (size_t i = 0; i < ARRAY_LEN(cases); i++)
        expect(cases[i].words, cases[i].expected);
}

static void files_are_read_as_people_write_them(void **state)
{
    static const struct {
        const char *text, *expected;
    } cases[] = {
        {"", "|models=-|"},
        {"[server]\nsocket-mode = 0600\nqueue-limit = 7", "|mode=600|listen=-|http=-|queue=7|"},
        {"\xef\xbb\xbf[server]\r\nmodels = /m\r\nsocket = /s\r\n", "|models=/m|socket=/s|"},
        {"[server]\rmodels = /m\rsocket = /s\r", "|models=/m|socket=/s|"},
        {"  [ Server ] ; why\n\tmodels=/m\n\t\tSocket_Mode: 666\n",
         "|models=/m|socket=-|mode=666|"},
        {"[server]\nmodels = /my models  # why\nsocket = /s ; why",
         "|models=/my models|socket=/s|"},
        {"[server]\nmodels = /a#b;c\n", "|models=/a#b;c|"},
        {"[server]\nmodels = \"/a ;b #c\" # why\nsocket = '/s'", "|models=/a ;b #c|socket=/s|"},
        {"[server]\nmodels = \u201c/m\u201d\n", "|models=/m|"},
        {"[server]\nmodels\u00a0=\u00a0/m\n", "|models=/m|"},
        {"[device]\nbatch-timeout = 1.001\n", "|timeout=1001|"},
        {"[server]\nhttp = # off\n", "|http=-|"},
        {"[server]\n[device]\n[server]\nhttp = h:1\n", "|http=h:1|"},

        {"\n[sever]\n", "a.ini:2: unknown section [sever]; the nearest is [server]"},
        {"[server\n", "a.ini:1: expected a [section] alone"},
        {"[server] models = /m\n", "a.ini:1: expected a [section] alone"},
        {"[device]\r\n\r\npresicion = fp16\r\n",
         "a.ini:3: unknown key 'presicion'; the nearest is 'precision' in [device]"},
        {"[server]\nprecision = fp16\n", "a.ini:2: 'precision' belongs in [device]"},
        {"models = /m\n", "a.ini:1: 'models' belongs in [server]"},
        {"[device]\nprecision = pf16\n", "a.ini:2: precision: 'pf16' is not one of"},
        {"[server]\nlog-level = warn\n", "the nearest is 'warning'"},
        {"[server]\nmodels = /a\n\nmodels = /b\n", "a.ini:4: 'models' is already set on line 2"},
        {"[server]\nmodels /m\nwrong = 1\n", "a.ini:2: expected 'key = value'"},
        {"[server]\nmodels = /a\n  /b\n", "a.ini:3: expected 'key = value'"},
        {"[server]\nmodels = \"/m\n", "a.ini:2: models: the quote is not closed"},
        {"[server]\nmodels = \"/m\" n\n", "text after the closing quote"},
        {"[server]\nsocket-mode = 0680\n", "not an octal mode"},
        {"[server]\nsocket-mode = 4755\n", "not an octal mode"},
        {"[server]\nqueue-limit = 0\n", "from 1 to 1000000"},
        {"[server]\nqueue-limit = 4,096\n", "from 1 to 1000000"},

        {"[model a]\nprecision = fp16\n[Model b]\nprecision = bf16\n", "|precision=fp32|"},
        {"[model a]\nprecision = FP16\n[model b c]\nmax-batch = 8\nbatch-delay = 1.001ms\n"
         "priority = low\nkeep-versions = 3\nwarm-up = x=1x2, 3x4\n",
         "|a=fp16,0,0us,0,0,|b c=-,8,1001us,-1,3,x=1x2, 3x4|"},
        {"[model.a]\n", "unknown section [model.a]; the nearest is [model NAME]"},
        {"[model a]\nbatch-delay = 0.5 ms\n[device]\nprecision = tf32\n", "|precision=tf32|"},
        {"[model]\n", "a.ini:1: expected a model's name"},
        {"[model a]\n[model  a ]\n", "a.ini:2: model 'a' already has a section"},
        {"[model a]\nmaxbatch = 1\n", "no key 'maxbatch'; the nearest is 'max-batch'"},
        {"[model a]\nmax-batch = 1\nmax_batch = 2\n", "is already set on line 2"},
        {"[model a]\nmax-batch = -1\n", "'-1' is not a whole number from 1"},
        {"[model a]\nkeep-versions = 17\n", "from 1 to 16"},
        {"[model a]\nbatch-delay = 5\n", "'5' is not a time such as 200us"},
        {"[model a]\nbatch-delay = 1001ms\n", "up to 1000ms"},
        {"[model a]\npriority = hi\n", "the nearest is 'high'"},
    };
    for (size_t i = 0; i < ARRAY_LEN(cases); i++)
        expect_from_file(cases[i].text, strlen(cases[i].text), cases[i].expected);
}

static void utf16_is_read_and_binary_is_refused(void **state)
{
    static const uint16_t wide[] = u"\ufeff[server]\r\nmodels = /mod\u00e8les\r\n";
    expect_from_file((const char *)wide, sizeof wide - 2, "|models=/mod\u00e8les|");
    expect_from_file((const char *)wide, sizeof wide - 3, "save it as UTF-8");
    expect_from_file("[server]\n\0models = /m", 21, "a.ini: not a text file: byte 10 is NUL");
}

static void long_lines_are_never_cut(void **state)
{
    static const struct {
        const char *start;
        int zeros;
        const char *expected;
    } cases[] = {
        {"models = /", 4084, "0001|socket=/s|"},
        {"models = /", 4085, "a.ini:2: the line has 4096 bytes; the limit is 4095"},
        {"# ", 9000, "|models=-|socket=/s|"},
        {"socket = /", 106, "a socket's path may have 107 bytes"},
        {"# ", (int)MIB, "the limit is 1 MiB"},
    };
    for (size_t i = 0; i < ARRAY_LEN(cases); i++) {
        struct text file = {0};
        text_printf(&file, "[server]\n%s%0*d\nsocket = /s\n", cases[i].start, cases[i].zeros + 1,
                    1);
        expect_from_file(file.chars, file.length, cases[i].expected);
        text_free(&file);
    }
}

static void flags_beat_the_file_whose_paths_start_at_its_folder(void **state)
{
    static const char file[] = "[server]\nmodels = m\nsocket = s\nhttp = h:1\n";
    write_ini(file, strlen(file));
    expect((const char *[]){"--socket", "t", "--config", "././a.ini", "--http=", NULL},
           "|models=././m|socket=t|mode=660|listen=-|http=-|");
}

static void the_cache_follows_the_environment(void **state)
{
    const char *const none[] = {NULL};
    setenv("XDG_CACHE_HOME", "/x", 1);
    expect(none, "|cache=/x/gpud|");
    setenv("CACHE_DIRECTORY", "/c", 1);
    expect(none, "|cache=/c|");
    expect((const char *[]){"--cache", "/mine", NULL}, "|cache=/mine|");
    unsetenv("CACHE_DIRECTORY");
    unsetenv("XDG_CACHE_HOME");
    unsetenv("HOME");
    expect(none, "|cache=-|");
    setenv("HOME", "/home/u", 1);
}

static void the_sample_file_parses_and_lists_every_key(void **state)
{
    expect((const char *[]){"--config", SAMPLE_INI, NULL},
           "|models=/var/lib/gpud/models|socket=-|");

    FILE *sample = fopen(SAMPLE_INI, "r");
    assert_non_null(sample);
    struct text enabled = {0};
    char line[256];
    while (fgets(line, sizeof line, sample))
        text_printf(&enabled, "%s", line + (line[0] == '#' && line[1] != ' '));
    fclose(sample);

    expect_from_file(enabled.chars, enabled.length,
                     "|queue=4096|log=2|device=auto|precision=fp32|");
    for (size_t i = 0; i < OPTION_COUNT; i++) {
        snprintf(line, sizeof line, "\n%s = ", option_defs[i].name);
        if (!strstr(enabled.chars, line))
            fail_msg("the sample lacks '%s'", option_defs[i].name);
    }
    text_free(&enabled);
}

static void help_lists_every_setting(void **state)
{
    char help[4096] = "";
    FILE *out = fmemopen(help, sizeof help, "w");
    assert_non_null(out);
    config_show(CONFIG_SHOW_HELP, out);
    fclose(out);
    assert_non_null(strstr(help, "--memory-limit SIZE"));
    assert_non_null(strstr(help, "--config FILE"));
    assert_non_null(strstr(help, "--queue-limit N"));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(flags_are_read_or_refused),
        cmocka_unit_test(files_are_read_as_people_write_them),
        cmocka_unit_test(utf16_is_read_and_binary_is_refused),
        cmocka_unit_test(long_lines_are_never_cut),
        cmocka_unit_test(flags_beat_the_file_whose_paths_start_at_its_folder),
        cmocka_unit_test(the_cache_follows_the_environment),
        cmocka_unit_test(the_sample_file_parses_and_lists_every_key),
        cmocka_unit_test(help_lists_every_setting),
    };
    return cmocka_run_group_tests(tests, enter_folder, remove_folder);
}
