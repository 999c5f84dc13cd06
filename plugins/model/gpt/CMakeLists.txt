dshost_add_plugin(gpt LIBTORCH SOURCES gpt.cpp corpus.cpp samples.cpp text.cpp)
