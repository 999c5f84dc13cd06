// Finds a plugin's manifest in its file, without loading it.
#pragma once

#include <dshost/manifest.h>

#include <cstddef>
#include <filesystem>
#include <span>
#include <string>

namespace dshost::host {

// The most bytes that a file's notes, the manifest among them, may take.
inline constexpr size_t kMaxNoteBytes = size_t{1} << 20;

struct ManifestNote {
  dsh_manifest_header header{};
  std::string json;
};

// Safe on any bytes, and touches only headers and notes. Throws a UsageError that completes the
// sentence "FILE ...".
ManifestNote find_manifest_note(std::span<const std::byte> file);

ManifestNote read_manifest_note(const std::filesystem::path& file);

}  // namespace dshost::host
