dshost_add_unit_test(shared_memory_tests
  SOURCES collectives_test.cpp failures_test.cpp meeting_test.cpp sums_test.cpp
  LIBRARIES dshost_shared_memory)
