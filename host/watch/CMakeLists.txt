target_sources(dshost_host PRIVATE effort.cpp failure_notes.cpp postmortem.cpp watchdog.cpp)
