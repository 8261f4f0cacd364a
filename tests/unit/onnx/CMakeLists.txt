gpud_unit_test(onnx_reader SOURCES wire.c LIBRARIES gpud_onnx)
target_link_options(test_onnx_reader PRIVATE LINKER:--wrap=malloc,--wrap=calloc)

gpud_unit_test(onnx_files SOURCES wire.c LIBRARIES gpud_onnx)

gpud_unit_test(operator_table LIBRARIES gpud_onnx)
target_compile_definitions(test_operator_table PRIVATE
  MANUAL_PATH="${PROJECT_SOURCE_DIR}/docs/models.md")
