find_package(Boost REQUIRED)
find_package(PNG REQUIRED)
find_path(SNDFILE_INCLUDE_DIR sndfile.h REQUIRED)
find_library(SNDFILE_LIBRARY sndfile REQUIRED)

add_library(dshost_media STATIC array.cpp audio.cpp histogram.cpp image.cpp item.cpp)
target_include_directories(dshost_media SYSTEM PRIVATE ${SNDFILE_INCLUDE_DIR} ${XXHASH_INCLUDE_DIR})
target_link_libraries(dshost_media
  PUBLIC dshost_internal Boost::headers PRIVATE PNG::PNG ${SNDFILE_LIBRARY} ${XXHASH_LIBRARY})
