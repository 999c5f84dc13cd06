// Writes safetensors files.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/store/durable_file.hpp"

namespace dshost::store {

struct Bytes {
  std::span<const std::byte> view;
  std::shared_ptr<const void> owner;  // keeps `view` valid
};

// A tensor, or consecutive elements of one.
struct Piece {
  std::string name;
  std::string dtype;           // as safetensors names it
  std::vector<int64_t> shape;  // of the whole tensor
  int64_t offset = 0;          // in elements
  int64_t elements = 0;
  // Called once, when the piece's turn comes, so that a file need not fit in memory. Turns come
  // with wider types first, and otherwise in the order given.
  std::function<Bytes()> fetch;
};

// A partial piece is stored flat as NAME@OFFSET. The metadata holds its tensor's shape, under that
// name with this prefix.
inline constexpr std::string_view kWholeShapePrefix = "whole-shape:";

// A file of weights that leaves its run keeps the model's settings in its metadata, as JSON. Paths
// are left out, since the file may be published.
inline constexpr const char* kModelSettingsKey = "dshost.settings";
std::string model_settings_text(const nlohmann::json& settings);

// The order in which write_tensors fetches pieces, for ranks that must take part without writing.
void sort_for_writing(std::vector<Piece>& pieces);

// Writes and syncs `path`. Throws, naming the file and the cause, if anything fails.
FileReceipt write_tensors(const std::filesystem::path& path, std::vector<Piece> pieces,
                          const std::string& settings = "");

// The same through a temporary file and a rename, so that `path` is never seen half written.
void replace_with_tensors(const std::filesystem::path& path, std::vector<Piece> pieces,
                          const std::string& settings = "");

}  // namespace dshost::store
