target_sources(dshost_host PRIVATE pack.cpp trained_model.cpp)
