# What is installed. The program finds its files from its own place, so the layout is fixed.
include(CMakePackageConfigHelpers)

set(api ${PROJECT_SOURCE_DIR}/plugin_api)

# The build tree is a prefix too.
set(config ${PROJECT_BINARY_DIR}/lib/cmake/dshost)
configure_file(dshostConfig.cmake.in ${config}/dshostConfig.cmake @ONLY)
write_basic_package_version_file(${config}/dshostConfigVersion.cmake COMPATIBILITY SameMajorVersion)
foreach(file DshostPlugin.cmake FindLibTorch.cmake plugin.map)
  configure_file(${api}/cmake/${file} ${config}/${file} COPYONLY)
endforeach()
# Not in lib/pkgconfig, which systems that have a lib64 do not search.
foreach(name dshost dshost-infer)
  configure_file(${name}.pc.in ${PROJECT_BINARY_DIR}/share/pkgconfig/${name}.pc @ONLY)
endforeach()
file(CREATE_LINK ${api}/include ${PROJECT_BINARY_DIR}/include SYMBOLIC)
get_filename_component(libtorch ${LibTorch_LIBRARY_DIR} DIRECTORY)
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/etc/dshost)
file(CREATE_LINK ${libtorch} ${PROJECT_BINARY_DIR}/etc/dshost/libtorch SYMBOLIC)

configure_file(modulefile.in modulefile @ONLY)

# No binary has a search path to LibTorch: the host opens it for them, through the link above.
set(programs dshost dshost-mlflow)
set(libraries dshost_core dshost_guest dshost_infer)
set(binaries ${programs} ${libraries} ${plugins})
# An RPATH, unlike a RUNPATH, also serves the libraries that a library links, and a program's serves
# all that it loads. Core and plugins have their own because their program may be Python.
set_property(TARGET ${programs} APPEND PROPERTY INSTALL_RPATH $ORIGIN/../lib/dshost/carried)
set_property(TARGET ${libraries} APPEND PROPERTY INSTALL_RPATH $ORIGIN/dshost/carried)
set_property(TARGET ${plugins} APPEND PROPERTY INSTALL_RPATH $ORIGIN/carried)
foreach(binary IN LISTS binaries)
  set_target_properties(${binary} PROPERTIES BUILD_WITH_INSTALL_RPATH ON)
  target_link_options(${binary} PRIVATE LINKER:--disable-new-dtags)
endforeach()
add_subdirectory(rhel9)

set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME runtime)
# Links, since a search path into conda's prefix would also bring its OpenSSL, zlib and the rest.
foreach(library IN LISTS LibTorch_RUNTIME_LIBRARIES)
  cmake_path(GET library FILENAME name)
  file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/lib/dshost/carried)
  file(CREATE_LINK ${library} ${PROJECT_BINARY_DIR}/lib/dshost/carried/${name} SYMBOLIC)
  install(FILES ${PROJECT_BINARY_DIR}/lib/dshost/carried/${name} DESTINATION lib/dshost/carried)
endforeach()
install(TARGETS ${programs} DESTINATION bin)
install(TARGETS ${libraries} LIBRARY DESTINATION lib NAMELINK_COMPONENT dev)
foreach(plugin IN LISTS plugins)
  get_target_property(folder ${plugin} LIBRARY_OUTPUT_DIRECTORY)
  file(RELATIVE_PATH folder ${PROJECT_BINARY_DIR} ${folder})
  if(plugin STREQUAL "cuda_plugin")
    install(TARGETS ${plugin} DESTINATION ${folder} COMPONENT cuda)
    # cudnn-frontend is compiled into it. Its wheel keeps the licence beside the headers.
    file(GLOB licence ${DSHOST_CUDNN_FRONTEND_INCLUDE_DIR}/../nvidia_cudnn_frontend-*/licenses/*)
    install(FILES ${licence} DESTINATION share/doc/dshost-cuda/cudnn-frontend COMPONENT cuda)
  else()
    install(TARGETS ${plugin} DESTINATION ${folder})
  endif()
endforeach()
# For Python models. With the bridge's sources, dshost can compile it for another version of Python.
install(DIRECTORY ${api}/python/dshost ${PROJECT_SOURCE_DIR}/plugins/model/python/bridge
  DESTINATION lib/dshost/python PATTERN __pycache__ EXCLUDE)
install(DIRECTORY ${api}/include DESTINATION lib/dshost/python/bridge)
if(TARGET dshost_bridge)
  set_target_properties(dshost_bridge PROPERTIES BUILD_WITH_INSTALL_RPATH ON)
  install(TARGETS dshost_bridge DESTINATION lib/dshost/python)
endif()
install(FILES man/dshost.1 DESTINATION share/man/man1)
install(FILES completion/dshost.bash DESTINATION share/bash-completion/completions RENAME dshost)
install(FILES ${PROJECT_SOURCE_DIR}/LICENSE DESTINATION share/doc/dshost RENAME copyright)
# These libraries are compiled in.
foreach(package libprotozero-dev libspdlog-dev nlohmann-json3-dev)
  install(FILES /usr/share/doc/${package}/copyright DESTINATION share/doc/dshost
    RENAME ${package}.copyright OPTIONAL)
endforeach()
install(FILES ${PROJECT_SOURCE_DIR}/README.md ${PROJECT_SOURCE_DIR}/CHANGELOG.md
  DESTINATION share/doc/dshost)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/docs DESTINATION share/doc/dshost)
install(FILES ${api}/python/README.md DESTINATION share/doc/dshost/plugin_api/python)

install(DIRECTORY ${api}/include/dshost DESTINATION include COMPONENT dev)
# What the manual links to. For most kinds of plugin, the shipped ones are the only examples.
install(DIRECTORY ${api}/examples ${api}/include DESTINATION share/doc/dshost/plugin_api
  COMPONENT dev)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/plugins DESTINATION share/doc/dshost COMPONENT dev)
install(DIRECTORY ${config} DESTINATION lib/cmake COMPONENT dev)
install(DIRECTORY ${PROJECT_BINARY_DIR}/share/pkgconfig DESTINATION share COMPONENT dev)

install(FILES ${CMAKE_CURRENT_BINARY_DIR}/modulefile DESTINATION share/modulefiles/dshost
  RENAME ${PROJECT_VERSION} COMPONENT module)

# The rest depends on the prefix, or on what the binaries link, so it is decided while installing.
install(SCRIPT install.cmake ALL_COMPONENTS)
install(CODE "dshost_install_setting([[${CMAKE_CURRENT_SOURCE_DIR}/defaults.yaml]])")
install(CODE "dshost_install_setting([[${PROJECT_BINARY_DIR}/etc/dshost/libtorch]])" COMPONENT link)

# Only packages have these.
install(CODE "dshost_install_libtorch([[${libtorch}]])" COMPONENT libtorch EXCLUDE_FROM_ALL)
install(DIRECTORY ${LibTorch_INCLUDE_DIR}/ DESTINATION lib/dshost/libtorch/include
  COMPONENT headers EXCLUDE_FROM_ALL)

# The cpu plugin opens oneDNN by name, so no tool sees that it is needed.
find_library(DSHOST_ONEDNN_LIBRARY dnnl REQUIRED)
file(REAL_PATH ${DSHOST_ONEDNN_LIBRARY} onednn)
string(REGEX REPLACE "(\\.so\\.[0-9]+).*" "\\1" onednn ${onednn})
# Debian's oneDNN links OpenCL. No RPATH but the program's serves a library that is opened by name, so
# within Python the carried OpenCL must be loaded already.
cmake_path(REPLACE_FILENAME onednn libOpenCL.so.1 OUTPUT_VARIABLE opencl)
if(EXISTS ${opencl})
  target_link_options(dshost_guest PRIVATE LINKER:--push-state,--no-as-needed,${opencl},--pop-state)
endif()
list(TRANSFORM binaries REPLACE ".+" "$<TARGET_FILE:\\0>")
install(CODE "dshost_carry_libraries([[${binaries}]] [[${onednn}]])"
  COMPONENT carried EXCLUDE_FROM_ALL)

if(PROJECT_IS_TOP_LEVEL)
  set(CPACK_GENERATOR DEB RPM TZST)
  set(CPACK_PROJECT_CONFIG_FILE ${CMAKE_CURRENT_SOURCE_DIR}/packages.cmake)
  set(CPACK_VERBATIM_VARIABLES ON)
  set(CPACK_DSHOST_LIBTORCH ${LibTorch_VERSION})
  string(REGEX REPLACE ".*\\." "libdnnl" CPACK_DSHOST_ONEDNN ${onednn})
  if(TARGET cuda_plugin)
    set(CPACK_DSHOST_CUDA cuda)
    # CUDA's runtime comes with LibTorch, and not from a Debian package.
    cmake_path(GET DSHOST_CUDART_LIBRARY PARENT_PATH CPACK_DEBIAN_PACKAGE_SHLIBDEPS_PRIVATE_DIRS)
  endif()
  include(CPack)
endif()
