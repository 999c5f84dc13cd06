dshost_add_plugin(wiretap SOURCES wiretap.cpp)
