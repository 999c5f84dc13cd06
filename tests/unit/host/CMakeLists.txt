dshost_add_unit_test(host_test
  SOURCES machine_test.cpp plan_test.cpp postmortem_test.cpp readers_test.cpp watchdog_test.cpp
  LIBRARIES dshost_host)
add_dependencies(host_test host_libcuda host_tripwire_plugin)
target_compile_definitions(host_test PRIVATE TRIPWIRE_PLUGIN="$<TARGET_FILE:host_tripwire_plugin>"
  MOCK_DRIVER="$<TARGET_FILE:host_libcuda>")
