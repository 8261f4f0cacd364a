add_library(gpud_proto STATIC address.c frame.c lane.c memfd.c tensor.c)
gpud_add_proto(gpud_proto gpud.proto)
target_link_libraries(gpud_proto PUBLIC gpud_common)

# The daemon needs xxHash, of which only the header is used. The library needs only protobuf-c:
# built without xxHash, it leaves the hashing of rows to the daemon.
if(GPUD_DAEMON)
  pkg_check_modules(XXHASH REQUIRED libxxhash)
else()
  pkg_check_modules(XXHASH QUIET libxxhash)
endif()
if(XXHASH_FOUND)
  target_sources(gpud_proto PRIVATE row_hash.c)
  target_include_directories(gpud_proto SYSTEM PRIVATE ${XXHASH_INCLUDE_DIRS})
  target_compile_definitions(gpud_proto PUBLIC GPUD_HAS_ROW_HASH)
endif()

# The daemon reads models with it, and the library puts their external data into them.
add_library(gpud_onnx_schema STATIC)
gpud_add_proto(gpud_onnx_schema onnx.proto)
target_link_libraries(gpud_onnx_schema PRIVATE gpud_options)
