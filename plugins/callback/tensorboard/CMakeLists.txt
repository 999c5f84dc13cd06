find_package(Boost REQUIRED)
find_path(PROTOZERO_INCLUDE_DIR protozero/pbf_writer.hpp REQUIRED)

add_library(tensorboard_files OBJECT event_file.cpp event_folder.cpp events.cpp)
target_include_directories(tensorboard_files SYSTEM PRIVATE ${PROTOZERO_INCLUDE_DIR})
target_link_libraries(tensorboard_files
  PUBLIC dshost::api nlohmann_json::nlohmann_json PRIVATE Boost::headers)

dshost_add_plugin(tensorboard SOURCES tensorboard.cpp LIBRARIES tensorboard_files)
