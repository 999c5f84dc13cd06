// The symbols that a shared library exports and imports, read without loading it.
#pragma once

#include <filesystem>

#include "host/base/text.hpp"

namespace dshost::host::check {

struct Linkage {
  Names exports;
  // Imports without a version, which the linker may never have found in any library.
  Names loose_imports;
};

// The file must have a manifest. Throws a UsageError that completes the sentence "FILE ...".
Linkage read_linkage(const std::filesystem::path& library);

// As C++ source would spell it.
std::string demangled(const std::string& symbol);

}  // namespace dshost::host::check
