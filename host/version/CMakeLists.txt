# The CUDA release that LibTorch, and so the cuda plugin, was built for.
set(DSHOST_CUDA_VERSION "")
if(TARGET LibTorch::cuda)
  file(STRINGS ${LibTorch_INCLUDE_DIR}/caffe2/core/macros.h line REGEX "\"CUDA_VERSION\"")
  string(REGEX MATCH "[0-9]+\\.[0-9]+" DSHOST_CUDA_VERSION "${line}")
endif()
configure_file(version.cpp.in version.cpp @ONLY)
target_sources(dshost_host PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/version.cpp)
