#include "device/idle_spin.h"
#include "tests/unit/unit.h"

#define FULL_NS 300
#define SHORT_NS 10

static void a_thread_stops_polling_only_while_that_holds_the_other_up(void **state)
{
    /* Each wait ends while the thread polls (p), soon after it has given up (s), or late (l). */
    static const struct {
        const char *name, *waits;
        int then_late;
        uint64_t limit_ns;
    } cases[] = {
        {"at first", "", 0, FULL_NS},
        {"long pauses", "llllll", 0, FULL_NS},
        {"a success between", "sspss", 0, FULL_NS},
        {"a long pause between", "sslss", 0, FULL_NS},
        {"three futile spins", "sss", 0, SHORT_NS},
        {"the last short spin", "sss", SHORT_SPINS - 1, SHORT_NS},
        {"another try", "sss", SHORT_SPINS, FULL_NS},
        {"a short spin that succeeds", "sssp", 0, FULL_NS},
    };
    for (size_t i = 0; i < ARRAY_LEN(cases); i++) {
        struct idle_spin spin = {FULL_NS, SHORT_NS};
        for (const char *wait = cases[i].waits; *wait; wait++) {
            if (*wait == 'p')
                idle_spin_note_success(&spin);
            else
                idle_spin_note_sleep(&spin, *wait == 's' ? FULL_NS - 1 : FULL_NS);
        }
        for (int late = 0; late < cases[i].then_late; late++)
            idle_spin_note_sleep(&spin, FULL_NS);
        if (idle_spin_limit_ns(&spin) != cases[i].limit_ns)
            fail_msg("%s", cases[i].name);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_thread_stops_polling_only_while_that_holds_the_other_up)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
