file(GLOB parts CONFIGURE_DEPENDS clients/*.c memory/*.c plans/*.c scheduling/*.c)
# Only its header is used, inlined.
pkg_check_modules(XXHASH REQUIRED libxxhash)
add_library(gpud_device STATIC device.c watch.c workers.c ${parts})
target_link_libraries(gpud_device PUBLIC gpud_compiler gpud_proto)
target_include_directories(gpud_device SYSTEM PRIVATE ${XXHASH_INCLUDE_DIRS})
