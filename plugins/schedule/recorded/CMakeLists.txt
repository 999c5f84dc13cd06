find_library(ZIP_LIBRARY zip REQUIRED)
dshost_add_plugin(recorded SOURCES recorded.cpp LIBRARIES nlohmann_json::nlohmann_json ${ZIP_LIBRARY})
