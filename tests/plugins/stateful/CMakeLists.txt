dshost_add_plugin(stateful LIBTORCH SOURCES stateful.cpp)
