gpud_unit_test(text LIBRARIES gpud_common)
