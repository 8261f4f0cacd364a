#include <stdio.h>
#include <string.h>

#include "common/text.h"
#include "tests/unit/unit.h"

static void only_bytes_outside_a_character_are_replaced(void **state)
{
    static const struct {
        const char *name, *text, *mended;
    } cases[] = {
        {"each length", "a\u00e9\u20ac\U0001f600", "a\u00e9\u20ac\U0001f600"},
        {"the edges", "\u0800\ud7ff\ue000\U00010000\U0010ffff",
         "\u0800\ud7ff\ue000\U00010000\U0010ffff"},
        {"Latin-1", "\xe8 \u00e8", "? \u00e8"},
        {"cut at the end", "\u00e9\xf0\x9f\x98", "\u00e9???"},
        {"cut within", "\xe2\x82'", "?\?'"},
        {"overlong", "\xc0\x80\xe0\x9f\xbf", "?????"},
        {"a surrogate", "\xed\xa0\x80", "???"},
        {"past the last", "\xf4\x90\x80\x80", "????"},
    };
    for (size_t i = 0; i < ARRAY_LEN(cases); i++) {
        char text[32];
        snprintf(text, sizeof text, "%s", cases[i].text);
        if (text_is_utf8(text) != (strcmp(text, cases[i].mended) == 0))
            fail_msg("%s: misjudged", cases[i].name);
        text_mend_utf8(text);
        if (strcmp(text, cases[i].mended) != 0)
            fail_msg("%s: %s", cases[i].name, text);
    }
}

static void controls_are_replaced_for_a_terminal(void **state)
{
    static const struct {
        const char *name, *text, *mended;
    } cases[] = {
        {"letters", "a \u00a0\u00e9\u2014\U0001f600", "a \u00a0\u00e9\u2014\U0001f600"},
        {"escape", "\x1b[2J\a\r\n\x7f", "?[2J????"},
        {"C1", "a\xc2\x9bz", "a?z"},
        {"a bare C1 byte", "a\x9bz", "a?z"},
        {"right to left", "a\u202ez\u202c", "a?z?"},
    };
    for (size_t i = 0; i < ARRAY_LEN(cases); i++) {
        char text[32];
        snprintf(text, sizeof text, "%s", cases[i].text);
        text_mend_for_terminal(text);
        if (strcmp(text, cases[i].mended) != 0)
            fail_msg("%s: %s", cases[i].name, text);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(only_bytes_outside_a_character_are_replaced),
        cmocka_unit_test(controls_are_replaced_for_a_terminal),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
