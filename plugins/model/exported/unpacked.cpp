#include "unpacked.hpp"

#include <cerrno>
#include <cstdlib>
#include <fstream>
#include <system_error>

namespace exported {
namespace {

[[noreturn]] void fail_to_write(const std::string& path) {
  throw std::runtime_error("cannot unpack the model's code to " + path + ": " +
                           std::generic_category().message(errno) +
                           "; set TMPDIR to another folder");
}

}  // namespace

Unpacked::Unpacked() {
  const char* given = std::getenv("TMPDIR");
  std::string pattern = given != nullptr && *given != '\0' ? given : "/tmp";
  pattern += "/dshost-XXXXXX";
  if (::mkdtemp(pattern.data()) == nullptr) fail_to_write(pattern);
  folder_ = pattern;
}

// It delegates so that the destructor runs if it throws.
Unpacked::Unpacked(const dshost::Package& package, const Names& entries) : Unpacked() {
  for (const std::string& entry : entries) {
    const std::string bytes = package.read(entry);
    std::ofstream file(path_of(entry), std::ios::binary);
    if (!(file << bytes << std::flush)) fail_to_write(path_of(entry));
  }
}

Unpacked::~Unpacked() {
  std::error_code ignored;
  std::filesystem::remove_all(folder_, ignored);
}

std::filesystem::path Unpacked::path_of(const std::string& entry) const {
  return folder_ / std::filesystem::path(entry).filename();
}

}  // namespace exported
