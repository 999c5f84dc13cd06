dshost_add_plugin(profile SOURCES profile.cpp report.cpp LIBRARIES nlohmann_json::nlohmann_json)
