gpud_unit_test(config LIBRARIES gpud_config)
target_compile_definitions(test_config PRIVATE SAMPLE_INI="${PROJECT_SOURCE_DIR}/configs/gpud.ini")
