dshost_add_plugin(collectives LIBTORCH SOURCES collectives.cpp)
