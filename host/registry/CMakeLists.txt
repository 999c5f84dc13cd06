target_sources(dshost_host PRIVATE
  address.cpp elf_needed.cpp elf_note.cpp manifest.cpp model_file.cpp option.cpp
  plugin_hash.cpp registry.cpp)
