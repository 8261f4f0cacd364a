gpud_unit_test(frame LIBRARIES gpud_proto)
