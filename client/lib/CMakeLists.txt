add_library(gpud_library SHARED
  buffer.c call.c call_lane.c call_retry.c call_socket.c client.c device.c dial.c interrupt.c link.c
  load.c model.c names.c onnx_file.c queue.c queue_retry.c routes.c scratch.c seat.c sender.c)
add_library(gpud::gpud ALIAS gpud_library)
set_target_properties(gpud_library PROPERTIES
  OUTPUT_NAME gpud VERSION ${PROJECT_VERSION} SOVERSION 0)
target_include_directories(gpud_library PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_link_libraries(gpud_library PRIVATE gpud_onnx_files gpud_proto)
# It is never unloaded, because its threads and its fork handlers may outlive a dlclose().
target_link_options(gpud_library PRIVATE
  LINKER:--as-needed LINKER:--exclude-libs,ALL LINKER:-z,nodelete)
