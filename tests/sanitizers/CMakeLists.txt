# Every build compiles these, which keeps them linted. Only that of tests/sanitizers/run links them.
add_library(sanitizer_hooks OBJECT hooks.c)
add_library(sanitizer_faults OBJECT faults.c)
if(CMAKE_BUILD_TYPE STREQUAL "Sanitized")
  target_link_options(sanitizer_hooks INTERFACE LINKER:--wrap=_exit)
  target_link_libraries(dshost PRIVATE sanitizer_hooks)
  add_executable(planted_faults $<TARGET_OBJECTS:sanitizer_faults>)
  target_link_libraries(planted_faults PRIVATE sanitizer_hooks)
endif()
