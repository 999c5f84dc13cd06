// A checkpoint's manifest.json.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "core/store/checkpoint.hpp"

namespace dshost::store {

inline constexpr int64_t kFormat = 1;
inline constexpr size_t kMaxManifestBytes = size_t{64} << 20;
inline constexpr int kMaxManifestDepth = 64;

struct Manifest {
  CheckpointInfo info;
  std::vector<FileReceipt> files;
};

nlohmann::json manifest_json(const Manifest& manifest);

// Puts a line with the checksum of `rest` before it. `rest` is a JSON object's members and its
// closing brace.
std::string seal_manifest(std::string_view rest);

std::string format_manifest(const Manifest& manifest);

// Throws NewerFormatError or safetensors::FormatError, which do not name the file.
Manifest parse_manifest(std::string_view text);

// A rank's files, as text that can travel to rank 0.
std::string format_receipt(const std::vector<FileReceipt>& files);
std::vector<FileReceipt> parse_receipt(std::string_view text);

}  // namespace dshost::store
