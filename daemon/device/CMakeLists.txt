file(GLOB parts CONFIGURE_DEPENDS clients/*.c memory/*.c plans/*.c scheduling/*.c)
add_library(gpud_device STATIC device.c watch.c workers.c ${parts})
target_link_libraries(gpud_device PUBLIC gpud_compiler gpud_proto)
