dshost_add_unit_test(arena_tests SOURCES arena_test.cpp LIBRARIES dshost_arena)

# The AVX-512 kernels' own code, with their width and tiles, in instructions that any tester has.
dshost_add_kernels(wide 16)

# In an executable LibTorch's symbols are global, so oneDNN must come first to keep its own.
find_library(DSHOST_ONEDNN_LIBRARY dnnl REQUIRED)
dshost_add_unit_test(cpu_tests SOURCES layers_test.cpp products_test.cpp
  LIBRARIES -Wl,--no-as-needed ${DSHOST_ONEDNN_LIBRARY} dshost_operators dshost_kernels
            dshost_kernels_wide)

# The linker keeps one copy of a weak symbol, which might be the one for a newer processor.
add_test(NAME kernels.share_no_code_between_instruction_sets
  COMMAND sh -c "nm -C --defined-only \"$@\" >symbols && ! grep ' W ' symbols | grep -v cpu::avx"
          sh $<TARGET_FILE:dshost_kernels_avx2> $<TARGET_FILE:dshost_kernels_avx512>)

add_executable(products_bench products_bench.cpp)
target_link_libraries(products_bench PRIVATE dshost_internal dshost_kernels dshost_onednn)
