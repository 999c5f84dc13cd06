find_package(GTest REQUIRED)
include(GoogleTest)

set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
set(DSHOST_PLUGIN_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/lib)

# dshost_add_unit_test(NAME SOURCES file... [LIBRARIES target...])
function(dshost_add_unit_test name)
  cmake_parse_arguments(PARSE_ARGV 1 test "" "" "SOURCES;LIBRARIES")
  add_executable(${name} ${test_SOURCES})
  # Tests run for milliseconds, and optimising them doubles their compile time.
  target_compile_options(${name} PRIVATE -O0)
  target_link_libraries(${name} PRIVATE dshost_internal GTest::gmock_main ${test_LIBRARIES})
  get_filename_component(folder ${CMAKE_CURRENT_SOURCE_DIR} NAME)
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60
    PROPERTIES TIMEOUT 120 LABELS unit.${folder})
endfunction()

dshost_add_folders(unit/*)
dshost_add_folders(plugins/*)
add_subdirectory(bench/native)
add_subdirectory(sanitizers)

set(DSHOST_TEST_PYTHON "" CACHE FILEPATH "A Python with packaging/python-test.txt, for end-to-end tests")
if(DSHOST_TEST_PYTHON)
  file(GLOB scripts CONFIGURE_DEPENDS e2e/test_*.py)
  foreach(script IN LISTS scripts)
    get_filename_component(name ${script} NAME_WE)
    add_test(NAME e2e.${name} COMMAND ${DSHOST_TEST_PYTHON} -m pytest -q ${script}
      WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
    set_tests_properties(e2e.${name} PROPERTIES
      ENVIRONMENT DSHOST_BUILD=${PROJECT_BINARY_DIR}
      LABELS e2e.${name}
      TIMEOUT 3600)
  endforeach()
else()
  message(STATUS "DSHOST_TEST_PYTHON is not set: building without the end-to-end tests")
endif()
