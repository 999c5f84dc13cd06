target_sources(dshost_host PRIVATE discovery.cpp host_table.cpp library.cpp libtorch.cpp)
