dshost_add_plugin(ema LIBTORCH SOURCES ema.cpp)
