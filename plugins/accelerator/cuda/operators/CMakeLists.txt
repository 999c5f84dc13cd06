# Knows no device. Link it before dshost_cuda_kernels, or before the tests' build of those.
add_library(dshost_cuda_operators STATIC EXCLUDE_FROM_ALL
  cross_entropy.cpp elementwise.cpp embedding.cpp linear.cpp norm.cpp operators.cpp
  optimizer.cpp)
target_link_libraries(dshost_cuda_operators PUBLIC LibTorch::cpu PRIVATE dshost::api)
target_precompile_headers(dshost_cuda_operators PRIVATE
  <torch/csrc/autograd/custom_function.h> <torch/library.h>)
