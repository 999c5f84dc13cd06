add_library(dshost_store STATIC
  checkpoint.cpp checkpoint_folder.cpp checkpoint_index.cpp checkpoint_manifest.cpp
  checkpoint_store.cpp checksum.cpp durable_file.cpp layout.cpp model_state.cpp open_weights.cpp
  pack.cpp reader_lock.cpp restoration.cpp tensor_set.cpp tensor_writer.cpp)
target_include_directories(dshost_store SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR})
target_link_libraries(dshost_store PUBLIC dshost_internal PRIVATE ${XXHASH_LIBRARY})
