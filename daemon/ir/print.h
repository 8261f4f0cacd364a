/* print.h: graphs and programs as text, for people. Thread: any. */
#pragma once

#include "common/text.h"
#include "ir/graph.h"
#include "ir/step.h"

/* A line for each value of the walk. */
void graph_print(const struct walk *walk, struct text *out);

/* What the step is, such as "matmul 1x128x64 bias relu", on part of a line. */
void step_print(const struct step *step, struct text *out);

/* Each step with its nodes and buffers, and the bodies of loops and regions indented. */
void program_print(const struct program *program, struct text *out);
