cmake_minimum_required(VERSION 3.25)
project(my_classifier LANGUAGES CXX)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

find_package(dshost 1.1 REQUIRED)
dshost_add_plugin(my_classifier LIBTORCH SOURCES my_classifier.cpp)

add_executable(call-my_classifier call.cpp)
target_link_libraries(call-my_classifier PRIVATE dshost::infer)
