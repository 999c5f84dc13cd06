add_library(host_libcuda SHARED libcuda.c)
set_target_properties(host_libcuda PROPERTIES
  OUTPUT_NAME cuda
  SUFFIX .so.1
  LIBRARY_OUTPUT_DIRECTORY ${DSHOST_PLUGIN_OUTPUT_DIRECTORY}/mock-driver)
