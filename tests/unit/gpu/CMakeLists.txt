# The tests in tests/gpu, which show as skipped without a GPU.
if(NOT DSHOST_TEST_PYTHON OR NOT TARGET cuda_plugin)
  return()
endif()
add_test(NAME gpu COMMAND ${DSHOST_TEST_PYTHON} ${PROJECT_SOURCE_DIR}/tests/gpu/run.py --only tests)
set_tests_properties(gpu PROPERTIES
  ENVIRONMENT DSHOST_BUILD=${PROJECT_BINARY_DIR}
  SKIP_RETURN_CODE 77
  TIMEOUT 3600)
