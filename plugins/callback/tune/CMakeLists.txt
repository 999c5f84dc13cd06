dshost_add_plugin(tune SOURCES tune.cpp driver.cpp LIBRARIES nlohmann_json::nlohmann_json)
