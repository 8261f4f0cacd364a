# The daemon, with a backend that fails on command. It is never installed.
add_executable(gpud-faulty faulty_backend.c)
target_link_libraries(gpud-faulty PRIVATE gpud_main)
target_link_options(gpud-faulty PRIVATE LINKER:--wrap=backend_open)

if(TARGET gpud_cubin)
  find_package(CUDAToolkit REQUIRED)
  target_sources(gpud-faulty PRIVATE gpu_fault.c)
  target_compile_definitions(gpud-faulty PRIVATE GPUD_HAS_CUDA)
  target_link_libraries(gpud-faulty PRIVATE gpud_cubin CUDA::cudart)
endif()
