pkg_check_modules(ZLIB REQUIRED IMPORTED_TARGET GLOBAL zlib)

add_library(gpud_oip STATIC
  blob.c call.c compress.c datatype.c describe.c idle.c repository_op.c match.c models.c service.c)
target_link_libraries(gpud_oip PUBLIC gpud_server PRIVATE PkgConfig::ZLIB)
