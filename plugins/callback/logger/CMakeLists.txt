find_package(Boost REQUIRED)

add_library(logger_history OBJECT csv.cpp file.cpp history.cpp media_folder.cpp row.cpp)
target_link_libraries(logger_history
  PUBLIC dshost::api PRIVATE Boost::headers nlohmann_json::nlohmann_json)

dshost_add_plugin(logger SOURCES logger.cpp LIBRARIES logger_history)
