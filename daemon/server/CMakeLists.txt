pkg_check_modules(LIBUV REQUIRED IMPORTED_TARGET GLOBAL libuv)

add_library(gpud_access STATIC access.c credentials.c)
target_link_libraries(gpud_access PUBLIC gpud_common)

file(GLOB native CONFIGURE_DEPENDS native/*.c)
add_library(gpud_server STATIC budget.c clients.c inbox.c listener.c restart.c server.c ${native})
target_link_libraries(gpud_server PUBLIC gpud_access gpud_models PkgConfig::LIBUV)

# What Prometheus and systemd see.
pkg_check_modules(SYSTEMD REQUIRED IMPORTED_TARGET GLOBAL libsystemd)
add_library(gpud_monitoring STATIC metrics.c systemd.c)
target_link_libraries(gpud_monitoring PUBLIC gpud_ir PkgConfig::LIBUV PRIVATE PkgConfig::SYSTEMD)

# The Open Inference Protocol, and its two frontends.
add_subdirectory(oip)
add_subdirectory(http)
add_subdirectory(grpc)
