/* fuzz.h: what the libFuzzer targets share. */
#pragma once

#include "common/error.h"

int LLVMFuzzerInitialize(int *argc, char ***argv);
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes);

/* Aborts, so that the fuzzer keeps the input. */
#define REQUIRE(condition) ((condition) ? (void)0 : fuzz_fail(#condition, __FILE__, __LINE__))
_Noreturn void fuzz_fail(const char *what, const char *file, int line);

/* A folder of this process's own, with at most one file. Both go when it exits. */
const char *fuzz_folder(void);

/* Writes that file, and returns its path. */
const char *fuzz_file(const char *name, const void *data, size_t bytes);
