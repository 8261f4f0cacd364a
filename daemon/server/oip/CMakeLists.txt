pkg_check_modules(ZLIB REQUIRED IMPORTED_TARGET GLOBAL zlib)

add_library(gpud_oip STATIC
  blob.c call.c classify.c compress.c datatype.c describe.c idle.c match.c models.c parameters.c
  repository_op.c sequence.c service.c strings.c)
target_link_libraries(gpud_oip PUBLIC gpud_server PRIVATE PkgConfig::ZLIB)
