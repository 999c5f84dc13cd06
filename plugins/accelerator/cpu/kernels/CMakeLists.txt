# dshost_add_kernels(NAME LANES FLAG...) makes dshost_kernels_NAME, in the namespace cpu::NAME.
function(dshost_add_kernels name lanes)
  set(target dshost_kernels_${name})
  set(sources adam attention dot gelu layer_norm pack pooling product sparse table tiles)
  list(TRANSFORM sources REPLACE ".+" "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/\\0.cpp")
  add_library(${target} STATIC ${sources})
  target_compile_definitions(${target} PRIVATE
    DSHOST_ISA=${name} DSHOST_ISA_NAME="${name}" DSHOST_LANES=${lanes})
  # Optimised in every build type, so that nothing from a standard header is left out of line.
  target_compile_options(${target} PRIVATE
    -O3 -ffp-contract=fast -fno-math-errno -Wno-psabi -mavx2 -mfma ${ARGN})
endfunction()

dshost_add_kernels(avx2 8)
dshost_add_kernels(avx512 16 -mavx512f -mavx512vl -mavx512dq -mprefer-vector-width=512)

add_library(dshost_kernels STATIC runnable.cpp)
target_link_libraries(dshost_kernels PRIVATE dshost_kernels_avx2 dshost_kernels_avx512)
