// A packed model's folder. docs/reference/packed-models.md gives its format.
#pragma once

#include <filesystem>
#include <nlohmann/json.hpp>

namespace dshost::store {

inline constexpr const char* kPackFile = "pack.json";
inline constexpr int kPackFormat = 1;

bool is_pack(const std::filesystem::path& folder);

// The contents of pack.json, with every key of the format. Throws, naming the file and the fault.
nlohmann::json read_pack(const std::filesystem::path& folder);

// Checks every byte of the files that `pack` lists. Throws, naming the file and the fault.
void verify_pack(const std::filesystem::path& folder, const nlohmann::json& pack);

// The size and checksum of each file in the folder, as pack.json lists them.
nlohmann::json list_pack_files(const std::filesystem::path& folder);

}  // namespace dshost::store
