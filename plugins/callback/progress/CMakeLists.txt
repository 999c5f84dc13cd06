add_library(progress_text OBJECT text.cpp)

dshost_add_plugin(progress SOURCES progress.cpp console.cpp LIBRARIES progress_text)
