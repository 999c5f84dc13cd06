cmake_minimum_required(VERSION 3.25)
project(dshost VERSION 1.1.0 LANGUAGES NONE
  DESCRIPTION "A training runtime on LibTorch, made of plugins")

# A plugin's project that fetches this one gets the headers and dshost_add_plugin(), and no more.
option(DSHOST_RUNTIME "Build dshost itself, beside the plugin API" ${PROJECT_IS_TOP_LEVEL})
option(DSHOST_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(DSHOST_WERROR "Treat compiler warnings as errors" OFF)

if(NOT DSHOST_RUNTIME)
  add_subdirectory(plugin_api)
  return()
endif()

enable_language(C CXX)
if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
# The ABI reads an omitted field as absent, so omitting one is no mistake.
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers $<$<BOOL:${DSHOST_WERROR}>:-Werror>)

# The build tree has the layout of an install.
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(DSHOST_CORE_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
set(DSHOST_PLUGIN_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/dshost)

list(APPEND CMAKE_MODULE_PATH ${PROJECT_SOURCE_DIR}/plugin_api/cmake)
find_package(LibTorch 2.11 REQUIRED)
# LibTorch's checks quote __FILE__, which would put this machine's folders into the binaries.
target_compile_options(LibTorch::cpu INTERFACE
  -fmacro-prefix-map=${PROJECT_SOURCE_DIR}/= -fmacro-prefix-map=${LibTorch_INCLUDE_DIR}/=)
find_package(nlohmann_json 3.11 REQUIRED)
find_package(Threads REQUIRED)

# Host, core and tests include one another's headers by their path from here. Plugins cannot.
add_library(dshost_internal INTERFACE)
target_include_directories(dshost_internal INTERFACE ${PROJECT_SOURCE_DIR})
target_link_libraries(dshost_internal INTERFACE dshost::api nlohmann_json::nlohmann_json)

# Adds every folder that matches the pattern and has a CMakeLists.txt.
function(dshost_add_folders pattern)
  file(GLOB lists CONFIGURE_DEPENDS ${pattern}/CMakeLists.txt)
  foreach(list IN LISTS lists)
    get_filename_component(folder ${list} DIRECTORY)
    add_subdirectory(${folder})
  endforeach()
endfunction()

add_subdirectory(plugin_api)
add_subdirectory(plugin_api/python)
add_subdirectory(core)
add_subdirectory(host)
dshost_add_folders(plugins/*/*)

# Everything but the tests.
add_custom_target(product)
get_property(plugins GLOBAL PROPERTY DSHOST_PLUGIN_TARGETS)
add_dependencies(product dshost dshost_core dshost_guest dshost_infer ${plugins})
add_subdirectory(packaging)

if(DSHOST_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
