pkg_check_modules(JANSSON REQUIRED IMPORTED_TARGET jansson)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/examples)

add_executable(first first.c)
target_link_libraries(first PRIVATE gpud::gpud gpud_options)

add_executable(digits digits/digits.c)
target_link_libraries(digits PRIVATE gpud::gpud gpud_options PkgConfig::JANSSON)

add_executable(connect4 selfplay/connect4.c)
target_link_libraries(connect4 PRIVATE gpud::gpud gpud_options Threads::Threads m)
