# Plugins to copy from; see docs/guides/write-a-model.md. The folder also builds alone:
#
#   cmake -S . -B build -Ddshost_ROOT=PREFIX && cmake --build build
if(CMAKE_SOURCE_DIR STREQUAL CMAKE_CURRENT_SOURCE_DIR)
  cmake_minimum_required(VERSION 3.18)
  project(dshost_examples LANGUAGES C CXX)
  find_package(dshost 1.0 REQUIRED)
endif()

dshost_add_plugin(regression LIBTORCH SOURCES regression.cpp)
dshost_add_plugin(gan LIBTORCH SOURCES gan.cpp)
dshost_add_plugin(layer_drop LIBTORCH SOURCES layer_drop.cpp)
dshost_add_plugin(auc LIBTORCH SOURCES auc.cpp)
dshost_add_plugin(local_sgd LIBTORCH SOURCES local_sgd.cpp)
dshost_add_plugin(weight_norm SOURCES weight_norm.c LIBRARIES m)
dshost_add_plugin(histograms SOURCES histograms.c)
