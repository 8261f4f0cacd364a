pkg_check_modules(INIH REQUIRED IMPORTED_TARGET GLOBAL inih)

add_library(gpud_config STATIC config.c file.c model_section.c model_settings.c options.c)
target_link_libraries(gpud_config PUBLIC gpud_common gpud_ir PRIVATE PkgConfig::INIH)
