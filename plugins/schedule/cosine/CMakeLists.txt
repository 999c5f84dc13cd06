dshost_add_plugin(cosine SOURCES cosine.cpp)
