dshost_add_plugin(rsqrt SOURCES rsqrt.cpp)
