dshost_add_unit_test(callbacks_test
  SOURCES logger_test.cpp progress_text_test.cpp retention_test.cpp
  LIBRARIES ckpt_retention logger_history progress_text)
