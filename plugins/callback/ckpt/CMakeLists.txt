add_library(ckpt_retention OBJECT retention.cpp)

add_library(ckpt_mirror OBJECT
  mirror/catalog.cpp mirror/checksum.cpp mirror/declared_files.cpp mirror/destination.cpp
  mirror/folder.cpp mirror/local_run.cpp mirror/pieces.cpp mirror/rclone.cpp mirror/restore.cpp
  mirror/search.cpp mirror/uploader.cpp)
target_include_directories(ckpt_mirror SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR})
target_link_libraries(ckpt_mirror PUBLIC dshost::api nlohmann_json::nlohmann_json ${XXHASH_LIBRARY})

dshost_add_plugin(ckpt SOURCES ckpt.cpp mirror/mirror.cpp
  LIBRARIES ckpt_mirror ckpt_retention Threads::Threads)
