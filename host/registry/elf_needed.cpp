#include "host/registry/elf_needed.hpp"

#include <algorithm>
#include <dshost/sdk/mapped_file.hpp>

#include "host/registry/elf_bytes.hpp"

namespace dshost::host {
namespace {

// By segments, as the loader does: a library need not have sections.
std::vector<std::string> read_needed(elf::Bytes file) {
  const std::vector<Elf64_Phdr> segments = elf::segments_of(file);
  const auto contents = [&](const Elf64_Phdr& segment) {
    return elf::slice(file, segment.p_offset, segment.p_filesz, "a segment");
  };
  const auto dynamic = std::ranges::find(segments, Elf64_Word{PT_DYNAMIC}, &Elf64_Phdr::p_type);
  if (dynamic == segments.end()) return {};

  uint64_t strings = 0;  // an address, not a place in the file
  std::vector<uint64_t> offsets;
  for (const Elf64_Dyn& entry : elf::records<Elf64_Dyn>(contents(*dynamic))) {
    if (entry.d_tag == DT_NULL) break;
    if (entry.d_tag == DT_STRTAB) strings = entry.d_un.d_ptr;
    if (entry.d_tag == DT_NEEDED) offsets.push_back(entry.d_un.d_val);
  }
  const auto holder = std::ranges::find_if(segments, [&](const Elf64_Phdr& segment) {
    return segment.p_type == PT_LOAD && strings - segment.p_vaddr < segment.p_filesz;
  });
  if (holder == segments.end()) return {};

  const elf::Bytes table = contents(*holder).subspan(strings - holder->p_vaddr);
  std::vector<std::string> names;
  names.reserve(offsets.size());
  for (const uint64_t offset : offsets) names.push_back(elf::name_at(table, offset));
  return names;
}

}  // namespace

std::vector<std::string> needed_libraries(const std::filesystem::path& library) {
  try {
    return read_needed(MappedFile(library).bytes());
  } catch (const std::runtime_error&) {
    return {};
  }
}

}  // namespace dshost::host
