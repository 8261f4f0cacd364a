file(GLOB families CONFIGURE_DEPENDS ops/*.c)
add_library(gpud_onnx STATIC formula.c node.c operators.c ${families})
target_link_libraries(gpud_onnx PUBLIC gpud_ir)
