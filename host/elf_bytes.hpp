// Reading an ELF file that may be damaged. Errors complete the sentence "FILE ...".
#pragma once

#include <cstdint>
#include <cstring>
#include <span>
#include <string>

#include "host/error.hpp"

namespace dshost::host::elf {

using Bytes = std::span<const std::byte>;

inline Bytes slice(Bytes file, uint64_t offset, uint64_t size, const char* what) {
  if (offset > file.size() || size > file.size() - offset) {
    throw UsageError("is truncated: " + std::string(what) + " runs past its " +
                     std::to_string(file.size()) + " bytes; copy or build it again");
  }
  return file.subspan(offset, size);
}

// By copy, since nothing in the file need be aligned.
template <class Record>
Record load(Bytes bytes) {
  Record record;
  std::memcpy(&record, bytes.data(), sizeof(record));
  return record;
}

[[noreturn]] inline void damaged(const std::string& what) {
  throw UsageError("is damaged: " + what + "; copy or build it again");
}

}  // namespace dshost::host::elf
