dshost_add_plugin(single LIBTORCH SOURCES single.cpp)
