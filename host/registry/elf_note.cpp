#include "host/registry/elf_note.hpp"

#include <elf.h>

#include <cstring>
#include <dshost/sdk/mapped_file.hpp>
#include <optional>

#include "host/base/error.hpp"
#include "host/registry/elf_bytes.hpp"

// The linker's name for this program's own ELF header, which says what a plugin must be built for.
extern "C" const Elf64_Ehdr kOwnHeader __asm__("__ehdr_start")
    __attribute__((visibility("hidden")));

namespace dshost::host {
namespace {

using elf::Bytes;
using elf::damaged;
using elf::load;
using elf::slice;

Elf64_Ehdr read_header(Bytes file) {
  if (file.empty()) throw UsageError("is empty; copy or build it again");
  if (std::memcmp(file.data(), ELFMAG, std::min<size_t>(SELFMAG, file.size())) != 0) {
    throw UsageError("is not a dshost plugin: it is not an ELF shared library");
  }
  const Elf64_Ehdr header = elf::header_of(file);
  if (header.e_ident[EI_CLASS] != kOwnHeader.e_ident[EI_CLASS] ||
      header.e_ident[EI_DATA] != kOwnHeader.e_ident[EI_DATA] ||
      header.e_machine != kOwnHeader.e_machine) {
    throw UsageError("was built for another architecture; build it for this machine");
  }
  if (header.e_type != ET_DYN) {
    throw UsageError("is not a dshost plugin: it is not a shared library; link it with -shared");
  }
  if (header.e_phentsize != sizeof(Elf64_Phdr)) damaged("its program headers have the wrong size");
  return header;
}

std::optional<Bytes> find_descriptor(Bytes notes, uint64_t alignment) {
  const auto padded = [=](uint64_t size) { return (size + alignment - 1) / alignment * alignment; };
  while (notes.size() >= sizeof(Elf64_Nhdr)) {
    const auto note = load<Elf64_Nhdr>(notes);
    const uint64_t start = padded(sizeof(note) + note.n_namesz);
    if (start + note.n_descsz > notes.size()) damaged("a note runs past its segment");
    if (note.n_type == DSH_NOTE_TYPE && note.n_namesz == sizeof(DSH_NOTE_OWNER) &&
        std::memcmp(&notes[sizeof(note)], DSH_NOTE_OWNER, sizeof(DSH_NOTE_OWNER)) == 0) {
      return notes.subspan(start, note.n_descsz);
    }
    notes = notes.subspan(std::min<uint64_t>(padded(start + note.n_descsz), notes.size()));
  }
  return std::nullopt;
}

ManifestNote decode(Bytes descriptor) {
  if (descriptor.size() <= sizeof(dsh_manifest_header) || descriptor.back() != std::byte{0}) {
    damaged("its manifest is cut short");
  }
  const Bytes text = descriptor.subspan(sizeof(dsh_manifest_header));
  return {.header = load<dsh_manifest_header>(descriptor),
          .json = {reinterpret_cast<const char*>(text.data()), text.size() - 1}};
}

}  // namespace

ManifestNote find_manifest_note(Bytes file) {
  const Elf64_Ehdr header = read_header(file);
  const std::vector<Elf64_Phdr> segments = elf::segments_of(file);
  // The loader would not miss this table, but it ends the file, so any truncation cuts it.
  slice(file, header.e_shoff, uint64_t{header.e_shnum} * header.e_shentsize,
        "the section header table");

  std::optional<Bytes> descriptor;
  size_t note_bytes = 0;
  for (const Elf64_Phdr& segment : segments) {
    if (segment.p_filesz == 0) continue;
    const Bytes contents = slice(file, segment.p_offset, segment.p_filesz, "a segment");
    if (segment.p_type != PT_NOTE || descriptor) continue;
    note_bytes += contents.size();
    if (note_bytes > kMaxNoteBytes) throw UsageError("has notes beyond the limit of 1 MiB");
    descriptor = find_descriptor(contents, segment.p_align == 8 ? 8 : 4);
  }
  if (!descriptor) {
    throw UsageError("is not a dshost plugin: it has no manifest (see DSH_MANIFEST)");
  }
  return decode(*descriptor);
}

ManifestNote read_manifest_note(const std::filesystem::path& file) {
  std::error_code absent;
  if (const auto kind = std::filesystem::status(file, absent);
      exists(kind) && !is_regular_file(kind)) {
    throw UsageError("is not a dshost plugin: it is not a file");
  }
  try {
    return find_manifest_note(MappedFile(file).bytes());
  } catch (const std::system_error& error) {
    throw UsageError("cannot be read: " + error.code().message());
  }
}

}  // namespace dshost::host
