#include "host/check/linkage.hpp"

#include <elf.h>

#include <boost/core/demangle.hpp>
#include <dshost/sdk/mapped_file.hpp>

#include "host/registry/elf_bytes.hpp"

namespace dshost::host::check {
namespace {

using elf::Bytes;
using elf::records;

class Sections {
 public:
  explicit Sections(Bytes file) : file_(file) {
    const Elf64_Ehdr header = elf::header_of(file);
    headers_ = records<Elf64_Shdr>(elf::slice(
        file, header.e_shoff, header.e_shnum * sizeof(Elf64_Shdr), "the section header table"));
    if (find(SHT_DYNSYM) == nullptr) elf::damaged("it has no section of dynamic symbols");
  }

  template <class Record>
  std::vector<Record> read(uint32_t type) const {
    const Elf64_Shdr* section = find(type);
    return section == nullptr ? std::vector<Record>() : records<Record>(contents(*section));
  }

  std::string name_at(uint64_t offset) const {
    const uint32_t index = find(SHT_DYNSYM)->sh_link;
    return elf::name_at(index < headers_.size() ? contents(headers_[index]) : Bytes(), offset);
  }

 private:
  const Elf64_Shdr* find(uint32_t type) const {
    const auto found = std::ranges::find(headers_, type, &Elf64_Shdr::sh_type);
    return found == headers_.end() ? nullptr : &*found;
  }

  Bytes contents(const Elf64_Shdr& section) const {
    return elf::slice(file_, section.sh_offset, section.sh_size, "a section");
  }

  Bytes file_;
  std::vector<Elf64_Shdr> headers_;
};

}  // namespace

Linkage read_linkage(const std::filesystem::path& library) {
  const MappedFile file(library);
  const Sections sections(file.bytes());
  Linkage linkage;
  const auto symbols = sections.read<Elf64_Sym>(SHT_DYNSYM);
  auto versions = sections.read<Elf64_Versym>(SHT_GNU_versym);
  versions.resize(symbols.size(), VER_NDX_GLOBAL);
  for (size_t i = 0; i < symbols.size(); ++i) {
    const Elf64_Sym& symbol = symbols[i];
    const auto binding = ELF64_ST_BIND(symbol.st_info);
    // An absolute symbol only names a version.
    if (binding == STB_LOCAL || symbol.st_shndx == SHN_ABS) continue;
    if (symbol.st_shndx != SHN_UNDEF) {
      linkage.exports.push_back(sections.name_at(symbol.st_name));
    } else if (binding != STB_WEAK && versions[i] <= VER_NDX_GLOBAL) {
      linkage.loose_imports.push_back(sections.name_at(symbol.st_name));
    }
  }
  std::ranges::sort(linkage.exports);
  std::ranges::sort(linkage.loose_imports);
  return linkage;
}

std::string demangled(const std::string& symbol) {
  // Otherwise a C function named `f` would be read as the type `float`.
  return symbol.starts_with("_Z") ? boost::core::demangle(symbol.c_str()) : symbol;
}

}  // namespace dshost::host::check
