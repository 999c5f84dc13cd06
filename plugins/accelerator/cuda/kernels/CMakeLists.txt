# The tests compile the same sources for the CPU, with or without CUDA.
set(names adam add add_rows column_sum cross_entropy gelu norm rotary sum_squares swiglu)
list(TRANSFORM names REPLACE ".+" "${CMAKE_CURRENT_SOURCE_DIR}/\\0.cu" OUTPUT_VARIABLE sources)
set_property(GLOBAL PROPERTY DSHOST_CUDA_KERNEL_SOURCES ${sources})
if(NOT DSHOST_CUDA OR NOT TARGET LibTorch::cuda)
  return()
endif()

# nvcc is called directly. CMake's CUDA language expects a toolkit's layout, which a wheel lacks.
set(homes ${LibTorch_INCLUDE_DIR}/../../nvidia/cu13 ${CUDAToolkit_ROOT} $ENV{CUDA_HOME})
find_program(DSHOST_NVCC nvcc HINTS ${homes} PATHS /usr/local/cuda PATH_SUFFIXES bin)
if(NOT DSHOST_NVCC)
  message(FATAL_ERROR "The cuda plugin needs nvcc: set CUDAToolkit_ROOT, or -DDSHOST_CUDA=OFF.")
endif()
get_filename_component(folder ${DSHOST_NVCC} DIRECTORY)
# The shared runtime, which LibTorch has loaded already.
find_library(DSHOST_CUDART_LIBRARY NAMES libcudart.so.13 cudart NAMES_PER_DIR
  HINTS ${folder}/../lib ${folder}/../lib64 REQUIRED)

set(flags -std=c++20 -O2 -ccbin ${CMAKE_CXX_COMPILER} -Xcompiler=-fPIC,-fvisibility=hidden
  -gencode=arch=compute_80,code=sm_80 -gencode=arch=compute_90,code=sm_90
  -gencode=arch=compute_90,code=compute_90 -Xptxas=--warn-on-spills,--warn-on-local-memory-usage)
if(DSHOST_WERROR)
  list(APPEND flags --Werror=all-warnings)
endif()
file(GLOB headers CONFIGURE_DEPENDS *.cuh *.hpp)
foreach(name source IN ZIP_LISTS names sources)
  add_custom_command(OUTPUT ${name}.o
    COMMAND ${CMAKE_CXX_COMPILER_LAUNCHER} ${DSHOST_NVCC} ${flags} -c ${source} -o ${name}.o
    DEPENDS ${source} ${headers}
    COMMENT "Building CUDA object ${name}.o"
    VERBATIM)
endforeach()

list(TRANSFORM names APPEND .o OUTPUT_VARIABLE objects)
add_library(dshost_cuda_kernels STATIC ${objects})
set_target_properties(dshost_cuda_kernels PROPERTIES LINKER_LANGUAGE CXX)
target_link_libraries(dshost_cuda_kernels PRIVATE dshost_cuda_stream ${DSHOST_CUDART_LIBRARY})
