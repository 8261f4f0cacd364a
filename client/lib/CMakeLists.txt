file(GLOB parts CONFIGURE_DEPENDS calls/*.c memory/*.c models/*.c transport/*.c)
add_library(gpud_library SHARED client.c interrupt.c names.c ${parts})
add_library(gpud::gpud ALIAS gpud_library)
set_target_properties(gpud_library PROPERTIES
  OUTPUT_NAME gpud VERSION ${PROJECT_VERSION} SOVERSION 0)
target_include_directories(gpud_library PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_include_directories(gpud_library PRIVATE ${PROJECT_SOURCE_DIR}/client)
target_link_libraries(gpud_library PRIVATE gpud_proto gpud_onnx_schema)
# It is never unloaded, because its threads and its fork handlers may outlive a dlclose().
target_link_options(gpud_library PRIVATE
  LINKER:--as-needed LINKER:--exclude-libs,ALL LINKER:-z,nodelete)
