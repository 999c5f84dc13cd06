dshost_add_plugin(linear SOURCES linear.cpp)
