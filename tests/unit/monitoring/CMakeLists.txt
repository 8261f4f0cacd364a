gpud_unit_test(http THREADED LIBRARIES gpud_http)
gpud_unit_test(metrics LIBRARIES gpud_monitoring)
gpud_unit_test(systemd LIBRARIES gpud_monitoring)
