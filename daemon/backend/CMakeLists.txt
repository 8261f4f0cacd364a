add_subdirectory(cpu)
add_subdirectory(cuda)

add_library(gpud_backend STATIC open.c)
target_link_libraries(gpud_backend PUBLIC gpud_cpu PRIVATE ${CMAKE_DL_LIBS})
