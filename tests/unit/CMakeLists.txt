pkg_check_modules(CMOCKA REQUIRED IMPORTED_TARGET GLOBAL cmocka)

# gpud_unit_test(NAME [THREADED] [SOURCES more.c...] LIBRARIES target...) builds test_NAME.c.
function(gpud_unit_test name)
  cmake_parse_arguments(ARG "THREADED" "" "SOURCES;LIBRARIES" ${ARGN})
  add_executable(test_${name} test_${name}.c ${ARG_SOURCES})
  set_target_properties(test_${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
  target_link_libraries(test_${name} PRIVATE ${ARG_LIBRARIES} PkgConfig::CMOCKA)
  target_compile_options(test_${name} PRIVATE -Wno-unused-parameter)
  add_test(NAME ${name} COMMAND test_${name})
  set_tests_properties(${name} PROPERTIES TIMEOUT 300)
  if(ARG_THREADED)
    set_tests_properties(${name} PROPERTIES LABELS threaded)
  endif()
endfunction()

# A folder of tests for each part of the product.
file(GLOB parts CONFIGURE_DEPENDS */CMakeLists.txt)
foreach(part ${parts})
  cmake_path(GET part PARENT_PATH folder)
  add_subdirectory(${folder})
endforeach()
