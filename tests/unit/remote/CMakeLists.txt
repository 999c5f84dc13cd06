dshost_add_unit_test(remote_test
  SOURCES address_test.cpp mirror_test.cpp mlflow_test.cpp
  LIBRARIES ckpt_mirror ckpt_retention dshost_host dshost_store mlflow_client)
