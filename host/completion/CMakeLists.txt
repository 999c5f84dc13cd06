target_sources(dshost_host PRIVATE completion.cpp)
