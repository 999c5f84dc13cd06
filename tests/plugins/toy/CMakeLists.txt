dshost_add_plugin(toy LIBTORCH SOURCES toy.cpp)
