# What every target shares: the language, the warnings, and where things are put.

set(CMAKE_C_STANDARD 11)
set(CMAKE_C_STANDARD_REQUIRED ON)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)

find_package(PkgConfig REQUIRED)
find_package(Threads REQUIRED)

add_library(gpud_options INTERFACE)
target_include_directories(gpud_options INTERFACE
  ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/daemon ${PROJECT_SOURCE_DIR})
target_compile_definitions(gpud_options INTERFACE _GNU_SOURCE GPUD_VERSION="${PROJECT_VERSION}")
target_compile_options(gpud_options INTERFACE
  -Wall -Wextra -Wshadow -Wconversion -Wstrict-prototypes -Wmissing-prototypes -Wvla
  -Wno-missing-field-initializers $<$<BOOL:${GPUD_WERROR}>:-Werror>)
target_link_libraries(gpud_options INTERFACE Threads::Threads m)

if(GPUD_SANITIZE)
  target_compile_options(gpud_options INTERFACE
    -fsanitize=${GPUD_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
  target_link_options(gpud_options INTERFACE -fsanitize=${GPUD_SANITIZE})
endif()

# Adds the protobuf-c code for `proto` to `target`, which includes it as "NAME.pb-c.h".
function(gpud_add_proto target proto)
  find_program(PROTOC_C protoc-c REQUIRED)
  pkg_check_modules(PROTOBUF_C REQUIRED IMPORTED_TARGET GLOBAL libprotobuf-c)
  cmake_path(GET proto STEM name)
  cmake_path(GET proto PARENT_PATH parent)
  set(folder ${CMAKE_CURRENT_BINARY_DIR}/generated)
  file(MAKE_DIRECTORY ${folder})
  add_custom_command(
    OUTPUT ${folder}/${name}.pb-c.c ${folder}/${name}.pb-c.h
    COMMAND ${PROTOC_C} --c_out=${folder} -I${CMAKE_CURRENT_SOURCE_DIR}/${parent} ${name}.proto
    DEPENDS ${proto})
  target_sources(${target} PRIVATE ${folder}/${name}.pb-c.c)
  target_include_directories(${target} SYSTEM PUBLIC ${folder})
  target_link_libraries(${target} PUBLIC PkgConfig::PROTOBUF_C)
endfunction()
