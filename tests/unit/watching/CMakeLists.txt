dshost_add_unit_test(watching_test
  SOURCES csv_test.cpp event_file_test.cpp media_test.cpp
  LIBRARIES dshost_media logger_history tensorboard_files)
