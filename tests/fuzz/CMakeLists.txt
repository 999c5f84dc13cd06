# tests/fuzz/run builds these with libFuzzer. Compiling them here too keeps them linted and in step
# with the readers.
file(GLOB fuzzers CONFIGURE_DEPENDS *_fuzzer.cpp)
add_library(fuzz_targets OBJECT ${fuzzers})
target_compile_options(fuzz_targets PRIVATE -O0)
target_link_libraries(fuzz_targets PRIVATE dshost_internal)
