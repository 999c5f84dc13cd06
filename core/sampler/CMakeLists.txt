add_library(dshost_sampler STATIC length_sampler.cpp sampler.cpp)
target_link_libraries(dshost_sampler PUBLIC dshost_internal)
