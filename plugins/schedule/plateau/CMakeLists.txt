dshost_add_plugin(plateau SOURCES plateau.cpp)
