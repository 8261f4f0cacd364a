# Each folder may include only those before it.
add_subdirectory(ir)
add_subdirectory(backend)
add_subdirectory(compiler)
add_subdirectory(config)
add_subdirectory(onnx)
add_subdirectory(device)
add_subdirectory(models)
add_subdirectory(server)

# A library, so that the tests can link it to a backend that fails.
add_library(gpud_main OBJECT main.c)
target_link_libraries(gpud_main PUBLIC
  gpud_server gpud_http gpud_grpc gpud_monitoring gpud_backend gpud_config)

add_executable(gpud)
target_link_libraries(gpud PRIVATE gpud_main)
