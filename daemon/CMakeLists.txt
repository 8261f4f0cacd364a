# Each folder may include only those before it.
add_subdirectory(base)
add_subdirectory(ir)
add_subdirectory(backend)
add_subdirectory(compiler)
add_subdirectory(config)
add_subdirectory(onnx)
add_subdirectory(device)
add_subdirectory(models)
add_subdirectory(server)

add_executable(gpud main.c)
target_link_libraries(gpud PRIVATE gpud_server gpud_monitoring gpud_backend gpud_config)
