dshost_add_plugin(sgd LIBTORCH SOURCES sgd.cpp)
