dshost_add_unit_test(sampler_test
  SOURCES drawn_order_test.cpp fixed_sampler_test.cpp length_sampler_test.cpp
  LIBRARIES dshost_sampler)

add_executable(sampler_bench sampler_bench.cpp)
target_link_libraries(sampler_bench PRIVATE dshost_sampler)
