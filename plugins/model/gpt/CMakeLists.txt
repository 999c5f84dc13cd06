dshost_add_plugin(gpt LIBTORCH SOURCES gpt.cpp contents.cpp corpus.cpp samples.cpp text.cpp)
