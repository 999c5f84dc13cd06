dshost_add_unit_test(config_test SOURCES formats_test.cpp values_test.cpp LIBRARIES dshost_host)
