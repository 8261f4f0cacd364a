# Writing kernels needs nothing of NVIDIA's, so it is built and tested everywhere.
file(GLOB writers CONFIGURE_DEPENDS source/*.c)
add_library(gpud_cuda_source STATIC ${writers})
target_link_libraries(gpud_cuda_source PUBLIC gpud_ir)

# Nor does keeping what was made.
add_library(gpud_cuda_reuse STATIC cache.c shared_cache.c)
target_link_libraries(gpud_cuda_reuse PUBLIC gpud_common)

if(NOT GPUD_CUDA)
  return()
endif()

# CMake would take the first nvcc on PATH, however old, and remember it. So it is given the first
# that is new enough.
function(gpud_is_new_enough result nvcc)
  execute_process(COMMAND ${nvcc} --version OUTPUT_VARIABLE text ERROR_QUIET)
  if(NOT text MATCHES "release ([0-9.]+)" OR CMAKE_MATCH_1 VERSION_LESS 12.8)
    set(${result} FALSE PARENT_SCOPE)
  endif()
endfunction()
if(NOT DEFINED CUDAToolkit_ROOT AND NOT DEFINED ENV{CUDAToolkit_ROOT})
  find_program(nvcc nvcc PATHS /usr/local/cuda/bin VALIDATOR gpud_is_new_enough NO_CACHE)
  if(nvcc)
    set(CUDAToolkit_NVCC_EXECUTABLE ${nvcc} CACHE FILEPATH "" FORCE)
    unset(CUDAToolkit_BIN_DIR CACHE)
  endif()
endif()
find_package(CUDAToolkit 12.8 QUIET)
find_path(CUDNN_INCLUDE_DIR cudnn_graph.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
find_library(CUDNN_LIBRARY cudnn HINTS ${CUDAToolkit_LIBRARY_DIR})
if(NOT CUDAToolkit_FOUND OR NOT CUDNN_INCLUDE_DIR OR NOT CUDNN_LIBRARY)
  message(STATUS "No CUDA backend: it needs the CUDA toolkit 12.8 or later, and cuDNN 9")
  return()
endif()
message(STATUS "CUDA backend: toolkit ${CUDAToolkit_VERSION}")

# NVRTC compiles the kernels when a model loads, for whichever GPU is there.
file(GLOB kernels CONFIGURE_DEPENDS kernels/*)
add_custom_command(
  OUTPUT kernel_files.c
  COMMAND ${CMAKE_COMMAND} -DFOLDER=${CMAKE_CURRENT_SOURCE_DIR}/kernels -DOUTPUT=kernel_files.c
          -P ${PROJECT_SOURCE_DIR}/cmake/embed_kernels.cmake
  DEPENDS ${kernels} ${PROJECT_SOURCE_DIR}/cmake/embed_kernels.cmake)
add_executable(gpud-nvrtc nvrtc_main.c)
set_target_properties(gpud-nvrtc PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/gpud)
target_link_libraries(gpud-nvrtc PRIVATE gpud_options CUDA::nvrtc)
add_library(gpud_cubin STATIC cubin.c kernel_files.c nvrtc_process.c)
add_dependencies(gpud_cubin gpud-nvrtc)
target_link_libraries(gpud_cubin PUBLIC gpud_cuda_reuse CUDA::nvrtc)

file(GLOB parts CONFIGURE_DEPENDS libraries/*.c tuning/*.c)
add_library(gpud_cuda MODULE
  enqueue.c executable.c gpu.c kernel_set.c launch.c monitor.c quick_tier.c switches.c transfers.c
  tensor_maps.c ${parts})
set_target_properties(gpud_cuda PROPERTIES
  PREFIX "" OUTPUT_NAME cuda LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/gpud)
target_include_directories(gpud_cuda SYSTEM PRIVATE ${CUDNN_INCLUDE_DIR})
target_link_libraries(gpud_cuda PRIVATE
  gpud_cubin gpud_cuda_source CUDA::cudart CUDA::cublasLt ${CUDNN_LIBRARY} ${CMAKE_DL_LIBS})
target_link_options(gpud_cuda PRIVATE $<$<NOT:$<BOOL:${GPUD_SANITIZE}>>:LINKER:--no-undefined>)
