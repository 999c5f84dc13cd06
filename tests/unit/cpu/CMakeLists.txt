# In an executable LibTorch's symbols are global, so oneDNN must come first to keep its own.
find_library(DSHOST_ONEDNN_LIBRARY dnnl REQUIRED)
dshost_add_unit_test(cpu_tests SOURCES onednn_products_test.cpp
  LIBRARIES -Wl,--no-as-needed ${DSHOST_ONEDNN_LIBRARY} dshost_onednn_products)
dshost_add_unit_test(arena_tests SOURCES arena_test.cpp LIBRARIES dshost_arena)
