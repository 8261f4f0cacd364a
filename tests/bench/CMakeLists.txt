add_executable(gpud-callers driver.c)
target_link_libraries(gpud-callers PRIVATE gpud_callers)
add_executable(gpud-mixed-callers mixed_callers.c)
target_link_libraries(gpud-mixed-callers PRIVATE gpud_callers)
