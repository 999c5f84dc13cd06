cmake_minimum_required(VERSION 3.25)
project(my_cpp_callback LANGUAGES CXX)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

find_package(dshost REQUIRED)
dshost_add_plugin(my_cpp_callback SOURCES my_cpp_callback.cpp)
