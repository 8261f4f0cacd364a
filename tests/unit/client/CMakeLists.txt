add_library(gpud_client_rig STATIC calls.c own_daemon.c ../onnx/wire.c)
target_link_libraries(gpud_client_rig PUBLIC gpud_library gpud_onnx PkgConfig::CMOCKA)
target_compile_definitions(gpud_client_rig PRIVATE DAEMON_PATH="$<TARGET_FILE:gpud>")
target_compile_options(gpud_client_rig PRIVATE -Wno-unused-parameter)
add_dependencies(gpud_client_rig gpud)

gpud_unit_test(api THREADED LIBRARIES gpud_client_rig)
gpud_unit_test(api_contract LIBRARIES gpud_client_rig)
gpud_unit_test(api_failures THREADED LIBRARIES gpud_client_rig)
gpud_unit_test(api_fork LIBRARIES gpud_client_rig)
gpud_unit_test(api_interrupts THREADED LIBRARIES gpud_client_rig)

gpud_unit_test(copiers THREADED SOURCES ${PROJECT_SOURCE_DIR}/client/lib/memory/copiers.c
  LIBRARIES gpud_common)
target_include_directories(test_copiers PRIVATE ${PROJECT_SOURCE_DIR}/client)
