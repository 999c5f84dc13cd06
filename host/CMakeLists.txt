find_package(Boost 1.74 CONFIG REQUIRED COMPONENTS program_options)
find_package(spdlog REQUIRED)
find_path(XXHASH_INCLUDE_DIR xxhash.h REQUIRED)
find_library(XXHASH_LIBRARY xxhash REQUIRED)
find_library(ZIP_LIBRARY zip REQUIRED)

add_library(dshost_host STATIC commands.cpp listing.cpp)
target_compile_definitions(dshost_host PRIVATE BOOST_DLL_USE_STD_FS)
target_include_directories(dshost_host SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR})
# Debian's libspdlog.so needs a newer C++ runtime than RHEL 9 has.
target_link_libraries(dshost_host
  PUBLIC dshost_internal spdlog::spdlog_header_only
  PRIVATE dshost_store dshost_version Boost::program_options ${XXHASH_LIBRARY} ${ZIP_LIBRARY}
    ${CMAKE_DL_LIBS})

# The CUDA release that LibTorch, and so the cuda plugin, was built for.
set(cuda_version "")
if(TARGET LibTorch::cuda)
  file(STRINGS ${LibTorch_INCLUDE_DIR}/caffe2/core/macros.h line REGEX "\"CUDA_VERSION\"")
  string(REGEX MATCH "[0-9]+\\.[0-9]+" cuda_version "${line}")
endif()
set_source_files_properties(listing.cpp PROPERTIES
  COMPILE_DEFINITIONS DSHOST_CUDA_VERSION="${cuda_version}")

add_executable(dshost main.cpp)
target_link_libraries(dshost PRIVATE dshost_host)

add_library(dshost_guest MODULE guest.cpp)
set_target_properties(dshost_guest PROPERTIES
  OUTPUT_NAME dshost-guest
  LIBRARY_OUTPUT_DIRECTORY ${DSHOST_CORE_DIRECTORY})
target_link_libraries(dshost_guest PRIVATE dshost_host)
target_link_options(dshost_guest PRIVATE LINKER:-z,defs)

# Each adds its sources to dshost_host.
dshost_add_folders(*)
