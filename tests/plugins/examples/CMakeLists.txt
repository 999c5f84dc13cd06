add_subdirectory(${PROJECT_SOURCE_DIR}/plugin_api/examples examples)
