dshost_add_unit_test(loop_tests
  SOURCES fit_loop_test.cpp loop_parts_test.cpp next_action_test.cpp step_test.cpp
          tiny_plugins.cpp tiny_run.cpp
  LIBRARIES dshost_loop Threads::Threads)
