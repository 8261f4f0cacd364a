file(GLOB passes CONFIGURE_DEPENDS *.c lengths/*.c regions/*.c)
add_library(gpud_compiler STATIC ${passes})
target_link_libraries(gpud_compiler PUBLIC gpud_ir gpud_cpu)
