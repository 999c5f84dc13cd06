find_path(XXHASH_INCLUDE_DIR xxhash.h REQUIRED)
find_library(XXHASH_LIBRARY xxhash REQUIRED)
dshost_add_folders(*)

# All that needs LibTorch. The tests link it too, and run it without a host.
file(GLOB sources CONFIGURE_DEPENDS
  loop/*.cpp resume/*.cpp routine/*.cpp inspect/*.cpp step/*.cpp exact/*.cpp model/*.cpp
  data/*.cpp media/media_*.cpp run/*.cpp)
add_library(dshost_loop OBJECT ${sources})
target_precompile_headers(dshost_loop PRIVATE <ATen/core/Tensor.h> <nlohmann/json.hpp> <filesystem>)
target_include_directories(dshost_loop SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR})
target_link_libraries(dshost_loop
  PUBLIC dshost_media dshost_sampler dshost_store LibTorch::cpu
  PRIVATE dshost_version ${XXHASH_LIBRARY} Threads::Threads)

add_library(dshost_core MODULE entry.cpp options.cpp infer/called_model.cpp infer/lent_outputs.cpp)
set_target_properties(dshost_core PROPERTIES
  OUTPUT_NAME dshost-core
  LIBRARY_OUTPUT_DIRECTORY ${DSHOST_CORE_DIRECTORY})
target_link_libraries(dshost_core PRIVATE dshost_loop)
target_link_options(dshost_core PRIVATE LINKER:-z,defs)
