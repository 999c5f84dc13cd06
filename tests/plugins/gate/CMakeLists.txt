dshost_add_plugin(gate SOURCES gate.cpp)
