# What `dshost new` writes, built where it lies.
set(templates ${PROJECT_SOURCE_DIR}/host/new/templates)
dshost_add_plugin(my_callback SOURCES ${templates}/callback/my_callback.c)
dshost_add_plugin(my_model LIBTORCH SOURCES ${templates}/model/my_model.cpp)
dshost_add_plugin(my_strategy LIBTORCH SOURCES ${templates}/strategy/my_strategy.cpp)
dshost_add_plugin(my_cpp_callback SOURCES ${templates}/cpp-callback/my_cpp_callback.cpp)
dshost_add_plugin(my_classifier LIBTORCH SOURCES ${templates}/classifier/my_classifier.cpp)
add_executable(call-my_classifier ${templates}/classifier/call.cpp)
target_link_libraries(call-my_classifier PRIVATE dshost_infer)
