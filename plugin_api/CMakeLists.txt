add_library(dshost_api INTERFACE)
add_library(dshost::api ALIAS dshost_api)
target_include_directories(dshost_api INTERFACE ${CMAKE_CURRENT_SOURCE_DIR}/include)
target_compile_features(dshost_api INTERFACE c_std_11 cxx_std_20)

include(cmake/DshostPlugin.cmake)
