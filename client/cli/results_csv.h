/* results_csv.h: the outputs of a call as a CSV table, with a row for each row of the input. */
#pragma once

#include "cli/results.h"

/* Appends the table to `file`. Text that a spreadsheet would run as a formula gets a ' before it.
 * For a terminal, control characters become '?'. */
gpud_status results_write_csv(const struct mapped_results *results, bool for_terminal,
                              struct store *file, gpud_error *err);
