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
    target_link_libraries(${target} PRIVATE LibTorch::cpu)
  endif()
  # A missing symbol should fail the author's build, not the user's run.
  target_link_options(${target} PRIVATE LINKER:-z,defs LINKER:--version-script=${exports})
endfunction()
