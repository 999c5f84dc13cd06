dshost_add_plugin(records SOURCES records.cpp)
