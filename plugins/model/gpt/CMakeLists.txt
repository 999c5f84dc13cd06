dshost_add_plugin(gpt LIBTORCH SOURCES gpt.cpp corpus.cpp text.cpp)
