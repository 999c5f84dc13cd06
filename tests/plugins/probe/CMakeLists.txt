dshost_add_plugin(probe SOURCES probe.cpp)
