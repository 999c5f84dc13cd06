#include "host/base/error.hpp"
#include "host/registry/elf_note.hpp"
#include "tests/fuzz/fuzz.hpp"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  try {
    const auto note = dshost::host::find_manifest_note(std::as_bytes(std::span(data, size)));
    dshost::fuzz::require(note.json.size() < size);
  } catch (const dshost::UsageError&) {
    return 0;
  }
  return 0;
}
