add_library(dshost_infer SHARED api.cpp predictor.cpp shared_accelerator.cpp)
set_target_properties(dshost_infer PROPERTIES
  OUTPUT_NAME dshost-infer
  SOVERSION ${PROJECT_VERSION_MAJOR}
  LIBRARY_OUTPUT_DIRECTORY ${DSHOST_CORE_DIRECTORY}
  LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
target_link_libraries(dshost_infer PUBLIC dshost::api PRIVATE dshost_host ${CMAKE_DL_LIBS})
# Plugins are never unloaded, and they point into this library.
target_link_options(dshost_infer PRIVATE LINKER:-z,defs LINKER:-z,nodelete LINKER:--as-needed
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
