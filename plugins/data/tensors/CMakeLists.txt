dshost_add_plugin(tensors
  SOURCES npy.cpp table.cpp tables.cpp tensors.cpp
  LIBRARIES nlohmann_json::nlohmann_json)
