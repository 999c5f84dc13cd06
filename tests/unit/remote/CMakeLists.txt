dshost_add_unit_test(remote_test
  SOURCES address_test.cpp mirror_test.cpp mlflow_test.cpp
  LIBRARIES ckpt_mirror ckpt_retention dshost_host dshost_store mlflow_client)
target_compile_definitions(remote_test PRIVATE
  FROZEN_MIRROR="${PROJECT_SOURCE_DIR}/tests/abi/v1.0/mirror")
