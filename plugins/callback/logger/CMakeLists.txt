add_library(logger_history OBJECT csv.c files.c history.c json.c media_folder.c row.c)
target_link_libraries(logger_history PUBLIC dshost::api)

dshost_add_plugin(logger SOURCES logger.c LIBRARIES logger_history)

set_target_properties(logger_history logger_plugin PROPERTIES C_EXTENSIONS OFF)
target_compile_definitions(logger_history PUBLIC _POSIX_C_SOURCE=200809L)
