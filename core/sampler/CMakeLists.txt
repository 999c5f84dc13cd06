add_library(dshost_sampler STATIC drawn_order.cpp length_sampler.cpp pools.cpp sampler.cpp)
target_link_libraries(dshost_sampler PUBLIC dshost_internal)
