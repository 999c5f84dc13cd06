// Links such as checkpoints/best. On a file system without symbolic links, each is a small file
// that holds the checkpoint's name. Needs no LibTorch.
#pragma once

#include <filesystem>
#include <fstream>
#include <optional>
#include <string>

namespace dshost {

// The name of the checkpoint beside it that `link` points at, or nothing if it is no such link.
inline std::optional<std::string> read_checkpoint_link(const std::filesystem::path& link) {
  constexpr uintmax_t kLongestName = 32;
  std::error_code fault;
  std::string name = std::filesystem::read_symlink(link, fault);
  if (fault && std::filesystem::file_size(link, fault) <= kLongestName) std::ifstream(link) >> name;
  const bool is_step = name.starts_with("step-") && name.find('/') == std::string::npos;
  return is_step ? std::optional(name) : std::nullopt;
}

// Any other path is returned as it is.
inline std::filesystem::path follow_checkpoint_link(const std::filesystem::path& path) {
  const auto name = read_checkpoint_link(path);
  return name ? path.parent_path() / *name : path;
}

}  // namespace dshost
