# Finds LibTorch under LibTorch_ROOT or CMAKE_PREFIX_PATH: an unpacked archive, a conda prefix, or
# the torch folder of a wheel.
#
# LibTorch's own TorchConfig.cmake is not used. With a CUDA build it demands a toolkit and links
# libtorch_cuda.so into everything, where dshost loads that half only on a GPU.
#
#   LibTorch::cpu    libtorch_cpu and libc10
#   LibTorch::cuda   libtorch_cuda and libc10_cuda, if this LibTorch has them
#
# LibTorch_RUNTIME_LIBRARIES names the compiler's libraries that it brings. conda's needs a newer
# libstdc++ than the system may have, and a process has only one.

find_path(LibTorch_INCLUDE_DIR torch/headeronly/version.h)
find_library(LibTorch_CPU_LIBRARY torch_cpu)
find_library(LibTorch_C10_LIBRARY c10)

if(LibTorch_INCLUDE_DIR)
  file(STRINGS ${LibTorch_INCLUDE_DIR}/torch/headeronly/version.h version_lines
    REGEX "^#define TORCH_VERSION_(MAJOR|MINOR|PATCH) ")
  list(TRANSFORM version_lines REPLACE ".* " "")
  list(JOIN version_lines "." LibTorch_VERSION)
endif()

include(FindPackageHandleStandardArgs)
find_package_handle_standard_args(LibTorch
  REQUIRED_VARS LibTorch_CPU_LIBRARY LibTorch_C10_LIBRARY LibTorch_INCLUDE_DIR
  VERSION_VAR LibTorch_VERSION
  REASON_FAILURE_MESSAGE "Pass -DLibTorch_ROOT=DIR, where DIR holds include/ and lib/.")

if(LibTorch_FOUND AND NOT TARGET LibTorch::cpu)
  get_filename_component(LibTorch_LIBRARY_DIR ${LibTorch_CPU_LIBRARY} DIRECTORY)

  file(GLOB LibTorch_RUNTIME_LIBRARIES
    ${LibTorch_LIBRARY_DIR}/libstdc++.so.6 ${LibTorch_LIBRARY_DIR}/libgcc_s.so.1)

  add_library(LibTorch::cpu INTERFACE IMPORTED GLOBAL)
  target_include_directories(LibTorch::cpu INTERFACE
    ${LibTorch_INCLUDE_DIR} ${LibTorch_INCLUDE_DIR}/torch/csrc/api/include)
  target_compile_definitions(LibTorch::cpu INTERFACE USE_DISTRIBUTED)
  target_link_libraries(LibTorch::cpu INTERFACE
    ${LibTorch_CPU_LIBRARY} ${LibTorch_C10_LIBRARY} ${LibTorch_RUNTIME_LIBRARIES})

  if(EXISTS ${LibTorch_LIBRARY_DIR}/libtorch_cuda.so)
    add_library(LibTorch::cuda INTERFACE IMPORTED GLOBAL)
    target_link_libraries(LibTorch::cuda INTERFACE LibTorch::cpu
      ${LibTorch_LIBRARY_DIR}/libtorch_cuda.so ${LibTorch_LIBRARY_DIR}/libc10_cuda.so)
  endif()
endif()
