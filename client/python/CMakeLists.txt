# pip runs this through pyproject.toml. In any other build it leaves a package for the tests.
find_package(Python 3.11 COMPONENTS Interpreter Development.Module QUIET)
if(NOT Python_FOUND AND SKBUILD)
  message(FATAL_ERROR "Python's headers are missing: install python3-dev")
elseif(NOT Python_FOUND)
  message(STATUS "No Python package: it needs the headers of Python 3.11 or later")
  return()
endif()

set(package ${PROJECT_BINARY_DIR}/python/gpud)
add_library(gpud_python MODULE
  native/calls.c native/client.c native/direct.c native/memory.c native/module.c native/state.c
  native/tensors.c)
set_target_properties(gpud_python PROPERTIES
  PREFIX "" OUTPUT_NAME _native SUFFIX .abi3.so LIBRARY_OUTPUT_DIRECTORY ${package}
  INSTALL_RPATH $ORIGIN)
target_compile_definitions(gpud_python PRIVATE Py_LIMITED_API=0x030b0000)
target_link_libraries(gpud_python PRIVATE gpud::gpud gpud_options Python::Module)
# Every function of a module is given the module.
set_source_files_properties(native/calls.c native/client.c native/direct.c native/memory.c
  native/state.c PROPERTIES COMPILE_OPTIONS -Wno-unused-parameter)

if(SKBUILD)
  install(TARGETS gpud_python DESTINATION gpud COMPONENT python)
  install(PROGRAMS $<TARGET_FILE:gpud_library> DESTINATION gpud COMPONENT python
    RENAME $<TARGET_SONAME_FILE_NAME:gpud_library>)
  if(GPUD_DAEMON AND GPUD_CLI)
    include(programs.cmake)
  endif()
else()
  set(sources ${CMAKE_CURRENT_SOURCE_DIR}/gpud)
  file(MAKE_DIRECTORY ${package}/pytorch)
  file(GLOB_RECURSE modules CONFIGURE_DEPENDS RELATIVE ${sources} gpud/*.py)
  foreach(module IN LISTS modules)
    file(CREATE_LINK ${sources}/${module} ${package}/${module} SYMBOLIC)
  endforeach()
endif()
