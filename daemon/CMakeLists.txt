# Each folder may include only those before it.
add_subdirectory(base)
add_subdirectory(ir)
add_subdirectory(backend)
add_subdirectory(compiler)
add_subdirectory(config)
add_subdirectory(onnx)
