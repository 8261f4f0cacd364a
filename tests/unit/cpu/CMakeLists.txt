gpud_unit_test(cpu_kernels SOURCES rig.c LIBRARIES gpud_cpu)
gpud_unit_test(cpu_maps SOURCES rig.c LIBRARIES gpud_cpu)
gpud_unit_test(cpu_steps SOURCES rig.c LIBRARIES gpud_cpu)
