pkg_check_modules(JANSSON REQUIRED IMPORTED_TARGET GLOBAL jansson)

add_library(gpud_models STATIC directory.c registry.c)
target_link_libraries(gpud_models PUBLIC gpud_device gpud_onnx PkgConfig::JANSSON)
