add_subdirectory(sampler)
add_subdirectory(store)
add_subdirectory(media)

file(GLOB loop_sources CONFIGURE_DEPENDS loop/*.cpp)
add_library(dshost_core MODULE entry.cpp options.cpp ${loop_sources})
set_target_properties(dshost_core PROPERTIES
  OUTPUT_NAME dshost-core
  LIBRARY_OUTPUT_DIRECTORY ${DSHOST_CORE_DIRECTORY})
set_source_files_properties(loop/continuity.cpp PROPERTIES
  COMPILE_DEFINITIONS DSHOST_VERSION="${PROJECT_VERSION}")
target_precompile_headers(dshost_core PRIVATE <ATen/core/Tensor.h> <nlohmann/json.hpp> <filesystem>)
target_include_directories(dshost_core SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR})
target_link_libraries(dshost_core PRIVATE
  dshost_media dshost_sampler dshost_store LibTorch::cpu ${XXHASH_LIBRARY} Threads::Threads)
target_link_options(dshost_core PRIVATE LINKER:-z,defs)
