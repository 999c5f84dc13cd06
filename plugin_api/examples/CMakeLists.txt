# Plugins to copy from; docs/models.md explains them.
dshost_add_plugin(regression LIBTORCH SOURCES regression.cpp)
dshost_add_plugin(gan LIBTORCH SOURCES gan.cpp)
dshost_add_plugin(layer_drop LIBTORCH SOURCES layer_drop.cpp)
dshost_add_plugin(auc LIBTORCH SOURCES auc.cpp)
dshost_add_plugin(weight_norm SOURCES weight_norm.c LIBRARIES m)
dshost_add_plugin(histograms SOURCES histograms.c)
