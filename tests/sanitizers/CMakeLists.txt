add_library(sanitizer_hooks OBJECT hooks.c)
target_link_options(sanitizer_hooks INTERFACE LINKER:--wrap=_exit)
target_link_libraries(dshost PRIVATE sanitizer_hooks)

add_executable(planted_faults faults.c)
target_link_libraries(planted_faults PRIVATE sanitizer_hooks)
