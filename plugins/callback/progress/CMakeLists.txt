add_library(progress_text OBJECT text.cpp)

dshost_add_plugin(progress
  SOURCES best.cpp console.cpp progress.cpp LIBRARIES nlohmann_json::nlohmann_json progress_text)
