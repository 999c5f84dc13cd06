# Links dshost so that what Debian 12 builds also loads on RHEL 9. As in Red Hat's gcc-toolset, a newer
# compiler is linked against the older runtime's interface. tests/e2e/test_rhel9.py checks the result.

add_library(dshost_gcc11_runtime STATIC condition_wait.c)
target_link_options(dshost_gcc11_runtime INTERFACE
  LINKER:--wrap=_ZNSt18condition_variable4waitERSt11unique_lockISt5mutexE)
foreach(binary IN LISTS binaries)
  target_link_libraries(${binary} PRIVATE dshost_gcc11_runtime)
endforeach()
if(TARGET dshost_bridge)
  target_link_libraries(dshost_bridge PRIVATE dshost_gcc11_runtime)
endif()

# The linker takes the first library that is called libcurl.so.4, and ignores the real one. The file
# has another name, so that the loader can never find it.
add_library(dshost_curl_interface SHARED curl_interface.c)
set_target_properties(dshost_curl_interface PROPERTIES NO_SONAME ON C_VISIBILITY_PRESET default)
target_link_options(dshost_curl_interface PRIVATE LINKER:-soname,libcurl.so.4)
foreach(binary mlflow_plugin dshost-mlflow)
  target_link_libraries(${binary} PRIVATE $<TARGET_FILE:dshost_curl_interface>)
  add_dependencies(${binary} dshost_curl_interface)
endforeach()
