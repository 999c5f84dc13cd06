#include "host/elf_needed.hpp"

#include <elf.h>

#include <algorithm>
#include <fstream>

namespace dshost::host {
namespace {

// Zeros if it lies beyond the file, which ends every table below.
template <class Record>
Record read_at(std::istream& file, uint64_t offset) {
  Record record{};
  file.seekg(static_cast<std::streamoff>(offset));
  return file.read(reinterpret_cast<char*>(&record), sizeof(record)) ? record : Record{};
}

std::vector<Elf64_Phdr> read_segments(std::istream& file) {
  const auto header = read_at<Elf64_Ehdr>(file, 0);
  std::vector<Elf64_Phdr> segments(header.e_phnum);
  for (size_t index = 0; index < segments.size(); ++index) {
    segments[index] = read_at<Elf64_Phdr>(file, header.e_phoff + index * sizeof(Elf64_Phdr));
  }
  return segments;
}

}  // namespace

std::vector<std::string> needed_libraries(const std::filesystem::path& library) {
  std::ifstream file(library, std::ios::binary);
  const std::vector<Elf64_Phdr> segments = read_segments(file);
  const auto dynamic = std::ranges::find(segments, Elf64_Word{PT_DYNAMIC}, &Elf64_Phdr::p_type);
  if (dynamic == segments.end()) return {};

  uint64_t strings = 0;  // an address, not a place in the file
  std::vector<uint64_t> offsets;
  for (uint64_t at = 0; at < dynamic->p_filesz; at += sizeof(Elf64_Dyn)) {
    const auto entry = read_at<Elf64_Dyn>(file, dynamic->p_offset + at);
    if (entry.d_tag == DT_NULL) break;
    if (entry.d_tag == DT_STRTAB) strings = entry.d_un.d_ptr;
    if (entry.d_tag == DT_NEEDED) offsets.push_back(entry.d_un.d_val);
  }
  const auto holder = std::ranges::find_if(segments, [&](const Elf64_Phdr& segment) {
    return segment.p_type == PT_LOAD && strings - segment.p_vaddr < segment.p_filesz;
  });
  if (holder == segments.end()) return {};

  std::vector<std::string> names;
  for (const uint64_t offset : offsets) {
    file.seekg(static_cast<std::streamoff>(strings - holder->p_vaddr + holder->p_offset + offset));
    if (std::string name; std::getline(file, name, '\0')) names.push_back(std::move(name));
  }
  return names;
}

}  // namespace dshost::host
