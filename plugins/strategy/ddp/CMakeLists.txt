dshost_add_plugin(ddp LIBTORCH SOURCES ddp.cpp)
