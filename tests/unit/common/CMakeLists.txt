gpud_unit_test(text LIBRARIES gpud_common)
gpud_unit_test(cgroup LIBRARIES gpud_common)
