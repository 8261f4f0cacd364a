add_library(gpud_proto STATIC address.c frame.c lane.c memfd.c row_hash.c tensor.c)
gpud_add_proto(gpud_proto gpud.proto)
target_link_libraries(gpud_proto PUBLIC gpud_common)
# Only its header is used, inlined.
pkg_check_modules(XXHASH REQUIRED libxxhash)
target_include_directories(gpud_proto SYSTEM PRIVATE ${XXHASH_INCLUDE_DIRS})

# The daemon reads models with it, and the library puts their external data into them.
add_library(gpud_onnx_schema STATIC)
gpud_add_proto(gpud_onnx_schema onnx.proto)
target_link_libraries(gpud_onnx_schema PRIVATE gpud_options)
