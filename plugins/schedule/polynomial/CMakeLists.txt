dshost_add_plugin(polynomial SOURCES polynomial.cpp)
