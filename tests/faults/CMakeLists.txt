# The daemon, with a backend that fails on command. It is never installed.
add_executable(gpud-faulty faulty_backend.c)
target_link_libraries(gpud-faulty PRIVATE gpud_main)
target_link_options(gpud-faulty PRIVATE LINKER:--wrap=backend_open)

# The daemon, with a GPU's plans on the CPU.
add_executable(gpud-gpu-plans gpu_plans.c)
target_link_libraries(gpud-gpu-plans PRIVATE gpud_main)
target_link_options(gpud-gpu-plans PRIVATE LINKER:--wrap=backend_open)

if(TARGET gpud_cubin)
  find_package(CUDAToolkit REQUIRED)
  target_sources(gpud-faulty PRIVATE gpu_fault.c)
  target_compile_definitions(gpud-faulty PRIVATE GPUD_HAS_CUDA)
  target_link_libraries(gpud-faulty PRIVATE gpud_cubin CUDA::cudart)

  # It also answers to the driver's name, which the daemon looks for.
  add_library(mock_cuda MODULE mock_cuda.c)
  set_target_properties(mock_cuda PROPERTIES
    PREFIX "" C_VISIBILITY_PRESET default LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
  target_include_directories(mock_cuda PRIVATE ${PROJECT_SOURCE_DIR}/daemon)
  target_include_directories(mock_cuda SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
  target_compile_options(mock_cuda PRIVATE -Wno-unused-parameter)
  target_link_options(mock_cuda PRIVATE LINKER:-soname,libcuda.so.1)
endif()
