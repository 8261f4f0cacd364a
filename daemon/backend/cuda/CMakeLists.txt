# The rest is not built until it runs loops and regions.
add_library(gpud_cuda_reuse STATIC cache.c shared_cache.c)
target_link_libraries(gpud_cuda_reuse PUBLIC gpud_common)
return()

# Writing kernels needs nothing of NVIDIA's, so it is built and tested everywhere.
add_library(gpud_cuda_source STATIC
  source/attention.c source/chain.c source/convolutions.c source/fused.c source/plain.c source/schedule.c
  source/writer.c)
target_link_libraries(gpud_cuda_source PUBLIC gpud_ir)

# Nor does keeping what was made.
add_library(gpud_cuda_reuse STATIC cache.c shared_cache.c)
target_link_libraries(gpud_cuda_reuse PUBLIC gpud_common)

if(NOT GPUD_CUDA)
  return()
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
add_library(gpud_cubin STATIC cubin.c kernel_files.c)
target_link_libraries(gpud_cubin PUBLIC gpud_cuda_reuse CUDA::nvrtc)

add_library(gpud_cuda MODULE
  blas.c descriptors.c dnn.c executable.c gpu.c kernel_set.c launch.c monitor.c product.c autotune.c
  tower.c library_context.c)
set_target_properties(gpud_cuda PROPERTIES
  PREFIX "" OUTPUT_NAME cuda LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/gpud)
target_include_directories(gpud_cuda SYSTEM PRIVATE ${CUDNN_INCLUDE_DIR})
target_link_libraries(gpud_cuda PRIVATE
  gpud_cubin gpud_cuda_source CUDA::cudart CUDA::cublasLt ${CUDNN_LIBRARY} ${CMAKE_DL_LIBS})
target_link_options(gpud_cuda PRIVATE $<$<NOT:$<BOOL:${GPUD_SANITIZE}>>:LINKER:--no-undefined>)
