dshost_add_plugin(step SOURCES step.cpp)
