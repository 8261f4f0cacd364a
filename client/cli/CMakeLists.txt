pkg_check_modules(CLI_JANSSON REQUIRED IMPORTED_TARGET GLOBAL jansson)
pkg_check_modules(CLI_ZIP REQUIRED IMPORTED_TARGET GLOBAL libzip)

# What needs neither a daemon nor the engine.
add_library(gpud_cli_common STATIC
  adapt.c inputs.c inputs_random.c options.c output.c progress.c results.c results_csv.c timings.c
  files/cells.c files/csv.c files/encoding.c files/file.c files/json.c files/layout.c
  files/npy.c files/npz.c files/numbers.c files/pieces.c files/save.c
  files/spool.c files/store.c files/tensors.c)
target_include_directories(gpud_cli_common PUBLIC ${PROJECT_SOURCE_DIR}/client)
target_link_libraries(gpud_cli_common PUBLIC gpud_common PkgConfig::CLI_JANSSON PkgConfig::CLI_ZIP)

add_library(gpud_callers STATIC callers.c)
target_link_libraries(gpud_callers PUBLIC gpud_cli_common gpud::gpud)

add_executable(gpud-cli main.c
  commands/bench.c commands/infer.c commands/inspect.c commands/load.c commands/remote.c
  commands/profile.c commands/reports.c commands/top.c)
target_link_libraries(gpud-cli PRIVATE gpud_callers)
