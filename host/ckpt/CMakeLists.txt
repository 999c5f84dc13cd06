target_sources(dshost_host PRIVATE ckpt_command.cpp diff.cpp inspect.cpp)
