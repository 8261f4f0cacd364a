include(CheckLibraryExists)

pkg_check_modules(OPENBLAS REQUIRED IMPORTED_TARGET GLOBAL openblas)

add_library(gpud_cpu STATIC
  conv.c cpu.c gemm.c interpreter.c registers.c lines.c maps.c matmul.c profile.c reduce.c walk.c)
target_link_libraries(gpud_cpu PUBLIC gpud_ir PRIVATE PkgConfig::OPENBLAS)

# Lets loops be vectorised without changing any result: nothing reads errno or exception flags.
target_compile_options(gpud_cpu PRIVATE -fno-math-errno -fno-trapping-math)

# glibc has vector forms of the functions that networks use from 2.35 on.
check_library_exists(mvec _ZGVbN4v_erff "" GPUD_HAVE_LIBMVEC)
if(GPUD_HAVE_LIBMVEC AND CMAKE_C_COMPILER_ID STREQUAL GNU)
  target_compile_definitions(gpud_cpu PRIVATE HAVE_LIBMVEC)
  target_link_libraries(gpud_cpu PRIVATE mvec)
endif()

# The backend's operations share their signatures with a GPU's, and need few of the parameters.
set_source_files_properties(cpu.c PROPERTIES COMPILE_OPTIONS -Wno-unused-parameter)
