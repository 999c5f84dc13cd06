dshost_add_unit_test(loop_tests SOURCES loop_parts_test.cpp LIBRARIES Threads::Threads)
