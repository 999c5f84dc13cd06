# libyaml rather than yaml-cpp, which takes the rest of the file as text after a forgotten quote.
find_path(YAML_INCLUDE_DIR yaml.h REQUIRED)
find_library(YAML_LIBRARY yaml REQUIRED)
find_path(CSV_INCLUDE_DIR csv.h REQUIRED)
find_library(CSV_LIBRARY csv REQUIRED)

target_sources(dshost_host PRIVATE
  command_line.cpp config_file.cpp copied_run.cpp csv_reader.cpp json_reader.cpp layer_builder.cpp
  layers.cpp packed_model.cpp request.cpp site.cpp site_record.cpp spelling.cpp yaml_events.cpp
  yaml_reader.cpp)
target_include_directories(dshost_host SYSTEM PRIVATE ${YAML_INCLUDE_DIR} ${CSV_INCLUDE_DIR})
target_link_libraries(dshost_host PRIVATE ${YAML_LIBRARY} ${CSV_LIBRARY})
