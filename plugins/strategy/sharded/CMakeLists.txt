dshost_add_plugin(sharded LIBTORCH SOURCES block.cpp reducer.cpp sharded.cpp units.cpp)
