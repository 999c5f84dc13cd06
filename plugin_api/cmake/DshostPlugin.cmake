# dshost_find_libtorch()
#
# Defines LibTorch::cpu, and LibTorch::cuda if there is one. After find_package(dshost), they are of
# the LibTorch that this dshost runs on, unless LibTorch_ROOT names another copy of that release.
function(dshost_find_libtorch)
  if(TARGET LibTorch::cpu)
    return()
  endif()
  set(CMAKE_MODULE_PATH ${CMAKE_CURRENT_FUNCTION_LIST_DIR})
  get_property(release TARGET dshost::api PROPERTY DSHOST_LIBTORCH_VERSION)
  if(NOT LibTorch_ROOT)
    get_property(LibTorch_ROOT TARGET dshost::api PROPERTY DSHOST_LIBTORCH_ROOT)
  endif()
  if(release)
    find_package(LibTorch ${release} EXACT REQUIRED)
  else()
    find_package(LibTorch 2.11 REQUIRED)
  endif()
endfunction()

# dshost_add_plugin(NAME [LIBTORCH] SOURCES file... [LIBRARIES target...])
#
# Builds NAME.so as the target NAME_plugin, in DSHOST_PLUGIN_OUTPUT_DIRECTORY if that is set. One of
# the sources holds the manifest (DSHOST_PLUGIN or DSH_MANIFEST). LIBTORCH links LibTorch's CPU half.
function(dshost_add_plugin name)
  cmake_parse_arguments(PARSE_ARGV 1 plugin "LIBTORCH" "" "SOURCES;LIBRARIES")
  set(target ${name}_plugin)
  set(exports ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/plugin.map)

  add_library(${target} MODULE ${plugin_SOURCES})
  set_property(GLOBAL APPEND PROPERTY DSHOST_PLUGIN_TARGETS ${target})
  set_target_properties(${target} PROPERTIES
    PREFIX ""
    OUTPUT_NAME ${name}
    C_VISIBILITY_PRESET hidden
    CXX_VISIBILITY_PRESET hidden
    VISIBILITY_INLINES_HIDDEN ON
    LINK_DEPENDS ${exports})
  if(DSHOST_PLUGIN_OUTPUT_DIRECTORY)
    set_target_properties(${target} PROPERTIES
      LIBRARY_OUTPUT_DIRECTORY ${DSHOST_PLUGIN_OUTPUT_DIRECTORY})
  endif()

  target_link_libraries(${target} PRIVATE dshost::api ${plugin_LIBRARIES})
  if(plugin_LIBTORCH)
    dshost_find_libtorch()
    target_link_libraries(${target} PRIVATE LibTorch::cpu)
  endif()
  # A missing symbol should fail the author's build, not the user's run.
  target_link_options(${target} PRIVATE LINKER:-z,defs LINKER:--version-script=${exports})
endfunction()
