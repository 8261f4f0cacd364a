cmake_minimum_required(VERSION 3.25)
project(gpud VERSION 0.1.0 LANGUAGES C)

option(GPUD_BUILD_TESTS "Build the tests, benchmarks and examples" ${PROJECT_IS_TOP_LEVEL})
option(GPUD_CUDA "Build the CUDA backend, if the toolkit and cuDNN are found" ON)
option(GPUD_WERROR "Treat warnings as errors" OFF)
set(GPUD_SANITIZE "" CACHE STRING "Sanitizers, as for -fsanitize=")

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()

include(cmake/options.cmake)

add_subdirectory(daemon)
add_subdirectory(proto)
add_subdirectory(client/lib)
add_subdirectory(client/cli)
if(GPUD_BUILD_TESTS)
  enable_testing()
  add_subdirectory(client/examples)
  add_subdirectory(tests/unit)
  add_subdirectory(tests/bench)
endif()
