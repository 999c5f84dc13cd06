dshost_add_plugin(sync_debug SOURCES sync_debug.cpp LIBRARIES ${CMAKE_DL_LIBS})
