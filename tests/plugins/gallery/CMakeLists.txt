dshost_add_plugin(gallery SOURCES gallery.cpp)
dshost_add_plugin(painter LIBTORCH SOURCES painter.cpp)
