find_package(ZLIB REQUIRED)
dshost_add_plugin(fashion_mnist LIBTORCH SOURCES fashion_mnist.cpp idx_file.cpp LIBRARIES ZLIB::ZLIB)
