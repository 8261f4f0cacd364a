gpud_unit_test(access LIBRARIES gpud_access)
