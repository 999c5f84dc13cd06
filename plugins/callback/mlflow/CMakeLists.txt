find_package(Boost REQUIRED)
find_package(CURL 7.75 REQUIRED)

add_library(mlflow_client OBJECT
  access.cpp aws.cpp batches.cpp journal.cpp known_points.cpp names.cpp sender.cpp server.cpp
  user_settings.cpp)
target_include_directories(mlflow_client SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR})
target_link_libraries(mlflow_client
  PUBLIC dshost::api CURL::libcurl nlohmann_json::nlohmann_json Threads::Threads ${XXHASH_LIBRARY}
  PRIVATE Boost::headers)

dshost_add_plugin(mlflow SOURCES mlflow.cpp LIBRARIES mlflow_client)

add_executable(dshost-mlflow command.cpp)
target_link_libraries(dshost-mlflow PRIVATE mlflow_client)
add_dependencies(mlflow_plugin dshost-mlflow)
