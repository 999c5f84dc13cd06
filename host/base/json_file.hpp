#pragma once

#include <filesystem>
#include <fstream>
#include <nlohmann/json.hpp>

namespace dshost::host {

// For the records that a run leaves. Empty if the file is missing or damaged.
inline nlohmann::json read_object(const std::filesystem::path& path) {
  auto object = nlohmann::json::parse(std::ifstream(path), nullptr, /*allow_exceptions=*/false);
  return object.is_object() ? object : nlohmann::json::object();
}

}  // namespace dshost::host
