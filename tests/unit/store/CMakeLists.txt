set(tensors ${PROJECT_SOURCE_DIR}/plugins/data/tensors)
dshost_add_unit_test(store_test
  SOURCES checkpoint_store_test.cpp durability_test.cpp tensor_files_test.cpp
    tensors_plugin_test.cpp ${tensors}/npy.cpp ${tensors}/table.cpp ${tensors}/tables.cpp
  LIBRARIES dshost_store)

add_subdirectory(${PROJECT_SOURCE_DIR}/tests/fuzz ${PROJECT_BINARY_DIR}/tests/fuzz)
