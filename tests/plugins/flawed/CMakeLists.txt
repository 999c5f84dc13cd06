# For `dshost check` to catch. tests/e2e/test_check.py also compiles flawed.c with its switches.
dshost_add_plugin(flawed SOURCES flawed.c)
dshost_add_plugin(flawed_model SOURCES flawed_model.c LIBRARIES ${CMAKE_DL_LIBS})
dshost_add_plugin(flawed_strategy SOURCES flawed_strategy.c LIBRARIES ${CMAKE_DL_LIBS})
