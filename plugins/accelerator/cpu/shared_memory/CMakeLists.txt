add_library(dshost_shared_memory STATIC
  board.cpp call.cpp channel.cpp exchange.cpp meeting.cpp pipeline.cpp segment.cpp sums.cpp)
target_link_libraries(dshost_shared_memory PUBLIC Threads::Threads)
# Distributions build with -O2, at which GCC leaves most of these loops scalar.
set_source_files_properties(sums.cpp PROPERTIES COMPILE_OPTIONS -O3)

add_library(dshost_shared_memory_group STATIC group.cpp)
target_link_libraries(dshost_shared_memory_group
  PUBLIC dshost::api dshost_shared_memory PRIVATE LibTorch::cpu)
