# What `dshost new` writes, built where it lies.
set(templates ${PROJECT_SOURCE_DIR}/host/new/templates)
dshost_add_plugin(my_callback SOURCES ${templates}/callback/my_callback.c)
dshost_add_plugin(my_model LIBTORCH SOURCES ${templates}/model/my_model.cpp)
dshost_add_plugin(my_strategy LIBTORCH SOURCES ${templates}/strategy/my_strategy.cpp)
