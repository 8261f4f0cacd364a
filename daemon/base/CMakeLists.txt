add_library(gpud_base STATIC digest.c error.c log.c region.c suggest.c text.c thread.c)
target_link_libraries(gpud_base PUBLIC gpud_options)
