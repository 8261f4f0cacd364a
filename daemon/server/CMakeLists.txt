pkg_check_modules(LIBUV REQUIRED IMPORTED_TARGET GLOBAL libuv)

add_library(gpud_access STATIC access.c credentials.c)
target_link_libraries(gpud_access PUBLIC gpud_base)

add_library(gpud_server STATIC
  clients.c commands.c connection.c inbox.c infer.c listener.c loading.c reports.c restart.c
  server.c sharing.c tensors.c)
target_link_libraries(gpud_server PUBLIC gpud_access gpud_models PkgConfig::LIBUV)

# What Prometheus, a load balancer and systemd see.
pkg_check_modules(MONITORING REQUIRED IMPORTED_TARGET GLOBAL libmicrohttpd libsystemd)
add_library(gpud_monitoring STATIC http.c metrics.c systemd.c)
target_link_libraries(gpud_monitoring PUBLIC gpud_ir PkgConfig::LIBUV PRIVATE PkgConfig::MONITORING)
