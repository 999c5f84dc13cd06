dshost_add_plugin(scripted SOURCES scripted.cpp)
