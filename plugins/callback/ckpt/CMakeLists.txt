add_library(ckpt_retention OBJECT retention.cpp)

dshost_add_plugin(ckpt SOURCES ckpt.cpp LIBRARIES ckpt_retention)
