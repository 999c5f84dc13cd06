dshost_add_plugin(constant SOURCES constant.cpp)
