add_library(gpud_proto STATIC address.c frame.c lane.c memfd.c tensor.c)
gpud_add_proto(gpud_proto gpud.proto)
target_link_libraries(gpud_proto PUBLIC gpud_common)
