# Built by the preset "fuzz", which instruments everything for libFuzzer.
function(gpud_fuzzer name)
  add_executable(fuzz_${name} fuzz_${name}.c fuzz.c)
  set_target_properties(fuzz_${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/fuzz)
  target_link_libraries(fuzz_${name} PRIVATE ${ARGN})
  target_compile_options(fuzz_${name} PRIVATE -Wno-unused-parameter)
  # At a random address, the program can collide with the heap of older sanitizers.
  target_link_options(fuzz_${name} PRIVATE -fsanitize=fuzzer -no-pie)
  add_dependencies(fuzzers fuzz_${name})
endfunction()

find_program(PYTHON python3 REQUIRED NO_CACHE)
add_custom_command(
  OUTPUT ${PROJECT_BINARY_DIR}/fuzz/seeds/frames/0
  COMMAND ${CMAKE_COMMAND} -E env PYTHONPATH=${PROJECT_SOURCE_DIR}/tests/system
          ${PYTHON} ${CMAKE_CURRENT_SOURCE_DIR}/seeds.py ${PROJECT_BINARY_DIR}/fuzz/seeds
  DEPENDS seeds.py oip_seeds.py ${PROJECT_SOURCE_DIR}/configs/gpud.ini)
add_custom_target(fuzzers DEPENDS ${PROJECT_BINARY_DIR}/fuzz/seeds/frames/0)

gpud_fuzzer(frames gpud_server gpud_backend PkgConfig::CMOCKA)
target_sources(fuzz_frames PRIVATE daemon.c ../unit/onnx/wire.c)
gpud_fuzzer(oip gpud_http gpud_grpc gpud_backend)
target_sources(fuzz_oip PRIVATE daemon.c)
target_compile_definitions(fuzz_oip PRIVATE OIP_MODELS="${PROJECT_BINARY_DIR}/fuzz/seeds/models")
gpud_fuzzer(slots gpud_device_rig)
gpud_fuzzer(onnx gpud_onnx gpud_compiler)
gpud_fuzzer(tensors gpud_cli_common)
gpud_fuzzer(arrays gpud_http)
gpud_fuzzer(config gpud_models gpud_backend PkgConfig::CMOCKA)
target_sources(fuzz_config PRIVATE ../unit/onnx/wire.c)
gpud_fuzzer(settings gpud_models gpud_backend)
