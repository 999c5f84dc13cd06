dshost_add_plugin(empty LIBTORCH SOURCES empty.cpp)
