/* csv.h: a table of numbers, as spreadsheets, pandas, R and numpy.savetxt write one. */
#pragma once

#include "cli/files/tensors.h"

/* Appends one tensor of [rows, columns] to `list`. `*column_names` lives as long as the list, and
 * is NULL if there is no header. Lines end in '\n'. `text` is changed. */
gpud_status csv_parse(char *text, struct tensors *list, const char ***column_names,
                      gpud_error *err);
