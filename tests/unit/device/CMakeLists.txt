gpud_unit_test(scheduler LIBRARIES gpud_device)
gpud_unit_test(pool SOURCES card.c LIBRARIES gpud_device)
gpud_unit_test(alloc_queue SOURCES card.c LIBRARIES gpud_device)

add_library(gpud_device_rig STATIC pretend_gpu.c rig.c)
target_link_libraries(gpud_device_rig PUBLIC gpud_device gpud_cpu PkgConfig::CMOCKA)
target_link_options(gpud_device_rig INTERFACE LINKER:--wrap=malloc,--wrap=calloc,--wrap=realloc)
target_compile_options(gpud_device_rig PRIVATE -Wno-unused-parameter)

gpud_unit_test(device THREADED LIBRARIES gpud_device_rig)
gpud_unit_test(lanes THREADED LIBRARIES gpud_device_rig)
gpud_unit_test(tensors THREADED SOURCES client.c LIBRARIES gpud_device_rig)
gpud_unit_test(outcomes THREADED SOURCES client.c LIBRARIES gpud_device_rig)
gpud_unit_test(swaps THREADED SOURCES client.c LIBRARIES gpud_device_rig)
