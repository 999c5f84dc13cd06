target_sources(dshost_host PRIVATE
  failure_record.cpp invocation.cpp launcher.cpp pulse.cpp rank.cpp rendezvous.cpp
  run_directory.cpp run_lock.cpp starting_point.cpp supervisor.cpp)
