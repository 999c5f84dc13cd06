add_subdirectory(sampler)
add_subdirectory(store)

add_library(dshost_core MODULE options.cpp)
set_target_properties(dshost_core PROPERTIES
  OUTPUT_NAME dshost-core
  LIBRARY_OUTPUT_DIRECTORY ${DSHOST_CORE_DIRECTORY})
target_link_libraries(dshost_core PRIVATE dshost_internal LibTorch::cpu)
target_link_options(dshost_core PRIVATE LINKER:-z,defs)
