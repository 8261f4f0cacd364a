pkg_check_modules(LIBUV REQUIRED IMPORTED_TARGET GLOBAL libuv)

add_library(gpud_server STATIC
  commands.c connection.c inbox.c infer.c listener.c reports.c server.c sharing.c)
target_link_libraries(gpud_server PUBLIC gpud_models PkgConfig::LIBUV)
