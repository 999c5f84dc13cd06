// Reading an ELF file that may be damaged. Errors complete the sentence "FILE ...".
#pragma once

#include <elf.h>

#include <cstdint>
#include <cstring>
#include <span>
#include <string>
#include <vector>

#include "host/base/error.hpp"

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

template <class Record>
std::vector<Record> records(Bytes bytes) {
  std::vector<Record> list;
  for (; bytes.size() >= sizeof(Record); bytes = bytes.subspan(sizeof(Record))) {
    list.push_back(load<Record>(bytes));
  }
  return list;
}

inline Elf64_Ehdr header_of(Bytes file) {
  return load<Elf64_Ehdr>(slice(file, 0, sizeof(Elf64_Ehdr), "the ELF header"));
}

inline std::vector<Elf64_Phdr> segments_of(Bytes file) {
  const Elf64_Ehdr header = header_of(file);
  return records<Elf64_Phdr>(
      slice(file, header.e_phoff, header.e_phnum * sizeof(Elf64_Phdr), "the program header table"));
}

[[noreturn]] inline void damaged(const std::string& what) {
  throw UsageError("is damaged: " + what + "; copy or build it again");
}

inline std::string name_at(Bytes names, uint64_t offset) {
  if (offset >= names.size()) damaged("a name lies outside its table");
  const auto* start = reinterpret_cast<const char*>(&names[offset]);
  return {start, ::strnlen(start, names.size() - offset)};
}

}  // namespace dshost::host::elf
