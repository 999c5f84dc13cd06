# Only Gloo's headers: its code is inside LibTorch, and a second copy must never be linked.
find_path(DSHOST_GLOO_INCLUDE_DIR gloo/context.h HINTS ${LibTorch_INCLUDE_DIR} REQUIRED)

add_subdirectory(kernels)
add_subdirectory(operators)
add_library(dshost_arena STATIC arena.cpp)

add_subdirectory(shared_memory)

dshost_add_plugin(cpu LIBTORCH SOURCES allocator.cpp choice.cpp cpu.cpp route.cpp
  LIBRARIES dshost_shared_memory_group dshost_arena dshost_operators dshost_kernels)
target_compile_definitions(cpu_plugin PRIVATE USE_C10D_GLOO)
target_include_directories(cpu_plugin SYSTEM PRIVATE ${DSHOST_GLOO_INCLUDE_DIR})
