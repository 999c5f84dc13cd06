find_library(ZIP_LIBRARY zip REQUIRED)
dshost_add_plugin(exported LIBTORCH
  SOURCES deferred_gradients.cpp description.cpp exported.cpp gpu.cpp graph.cpp unpacked.cpp
  LIBRARIES nlohmann_json::nlohmann_json ${ZIP_LIBRARY} ${CMAKE_DL_LIBS})
