configure_file(version.hpp.in include/core/job/version.hpp @ONLY)
add_library(dshost_version INTERFACE)
target_include_directories(dshost_version INTERFACE ${CMAKE_CURRENT_BINARY_DIR}/include)
