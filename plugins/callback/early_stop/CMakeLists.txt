dshost_add_plugin(early-stop SOURCES early_stop.cpp)
