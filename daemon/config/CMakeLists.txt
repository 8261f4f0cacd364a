pkg_check_modules(INIH REQUIRED IMPORTED_TARGET GLOBAL inih)

add_library(gpud_config STATIC config.c file.c options.c)
target_link_libraries(gpud_config PUBLIC gpud_base gpud_ir PRIVATE PkgConfig::INIH)
