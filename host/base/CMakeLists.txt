target_sources(dshost_host PRIVATE held_folder.cpp log.cpp process.cpp signals.cpp text.cpp)
