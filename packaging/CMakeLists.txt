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
configure_file(dshost.pc.in ${PROJECT_BINARY_DIR}/lib/pkgconfig/dshost.pc @ONLY)
file(CREATE_LINK ${api}/include ${PROJECT_BINARY_DIR}/include SYMBOLIC)
get_filename_component(libtorch ${LibTorch_LIBRARY_DIR} DIRECTORY)
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/etc/dshost)
file(CREATE_LINK ${libtorch} ${PROJECT_BINARY_DIR}/etc/dshost/libtorch SYMBOLIC)

set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME runtime)
set_target_properties(dshost_core ${plugins} PROPERTIES INSTALL_RPATH ${LibTorch_LIBRARY_DIR})
install(TARGETS dshost dshost-mlflow DESTINATION bin)
install(TARGETS dshost_core DESTINATION lib)
install(TARGETS ${plugins} DESTINATION lib/dshost)
install(DIRECTORY ${api}/include/dshost DESTINATION include)
install(DIRECTORY ${config} DESTINATION lib/cmake)
install(FILES ${PROJECT_BINARY_DIR}/lib/pkgconfig/dshost.pc DESTINATION lib/pkgconfig)
install(DIRECTORY ${PROJECT_BINARY_DIR}/etc/dshost DESTINATION etc)
