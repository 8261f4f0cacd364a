add_executable(gpud-callers driver.c)
target_link_libraries(gpud-callers PRIVATE gpud_callers)
