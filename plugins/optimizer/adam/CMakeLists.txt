dshost_add_plugin(adam LIBTORCH SOURCES adam.cpp)
dshost_add_plugin(adamw LIBTORCH SOURCES adamw.cpp)
