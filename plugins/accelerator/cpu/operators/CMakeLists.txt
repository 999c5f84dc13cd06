find_path(DSHOST_ONEDNN_INCLUDE_DIR dnnl.h NO_PACKAGE_ROOT_PATH REQUIRED)
add_library(dshost_onednn STATIC onednn.cpp)
target_include_directories(dshost_onednn SYSTEM PRIVATE ${DSHOST_ONEDNN_INCLUDE_DIR})
target_link_libraries(dshost_onednn PRIVATE ${CMAKE_DL_LIBS})

# at::parallel_for is a template, which runs on one thread unless its caller has OpenMP. The threads
# must be those of LibTorch's own runtime.
find_library(DSHOST_OPENMP_LIBRARY NAMES libgomp.so.1 HINTS ${LibTorch_LIBRARY_DIR} REQUIRED)
add_library(dshost_operators STATIC
  attention.cpp dot.cpp elementwise.cpp layers.cpp linear.cpp operators.cpp products.cpp)
target_compile_options(dshost_operators PRIVATE -fopenmp)
target_link_libraries(dshost_operators PUBLIC LibTorch::cpu PRIVATE dshost_onednn ${DSHOST_OPENMP_LIBRARY})
