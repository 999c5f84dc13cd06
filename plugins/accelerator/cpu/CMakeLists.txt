find_path(DSHOST_ONEDNN_INCLUDE_DIR dnnl.h NO_PACKAGE_ROOT_PATH REQUIRED)
# Only Gloo's headers: its code is inside LibTorch, and a second copy must never be linked.
find_path(DSHOST_GLOO_INCLUDE_DIR gloo/context.h HINTS ${LibTorch_INCLUDE_DIR} REQUIRED)

add_library(dshost_sgemm STATIC sgemm.cpp)
target_include_directories(dshost_sgemm SYSTEM PRIVATE ${DSHOST_ONEDNN_INCLUDE_DIR})
target_link_libraries(dshost_sgemm PRIVATE ${CMAKE_DL_LIBS})

add_library(dshost_onednn_products STATIC onednn_products.cpp)
target_link_libraries(dshost_onednn_products PUBLIC LibTorch::cpu dshost_sgemm)

add_library(dshost_arena STATIC arena.cpp)

add_subdirectory(shared_memory)

dshost_add_plugin(cpu LIBTORCH SOURCES allocator.cpp cpu.cpp route.cpp
  LIBRARIES dshost_shared_memory_group dshost_arena dshost_onednn_products)
target_compile_definitions(cpu_plugin PRIVATE USE_C10D_GLOO)
target_include_directories(cpu_plugin SYSTEM PRIVATE ${DSHOST_GLOO_INCLUDE_DIR})
