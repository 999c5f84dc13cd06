// The names in a checkpoints/ folder and in a checkpoint.
#pragma once

#include <cstdint>
#include <dshost/sdk/run_layout.hpp>
#include <filesystem>
#include <map>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace dshost::store {

inline constexpr std::string_view kAttachmentPrefix = "files/";

// What is under way hides behind these prefixes.
inline constexpr std::string_view kStagingPrefix = ".staging-";
inline constexpr std::string_view kReplacedPrefix = ".replaced-";
inline constexpr std::string_view kTrashPrefix = ".trash-";

std::string step_name(int64_t step);
std::optional<int64_t> parse_step_name(std::string_view name);

std::string section_file(const std::string& section, int32_t rank);
// Nothing for a file that belongs to no section.
std::optional<std::string> section_of(std::string_view file);

// Whether `name` is a relative path that stays inside its folder.
bool stays_inside(std::string_view name);

// Sorted. Empty if there is no such folder.
std::vector<std::string> list_names(const std::filesystem::path& folder);

// The checkpoints in a checkpoints/ folder by step, sound or not. One that a killed process was
// replacing is found under its hidden name.
std::map<int64_t, std::filesystem::path> find_steps(const std::filesystem::path& folder);

// What a user's path stands for, oldest first: a checkpoint itself, or all those of a run directory
// or checkpoints/ folder. Empty if it is none of these.
std::vector<std::filesystem::path> find_checkpoints(const std::filesystem::path& given);

// Runs `read`, and again as long as it fails while the checkpoints at `path` change: a live run may
// delete one between its being found and being opened.
template <class Read>
auto read_beside_live_run(const std::filesystem::path& path, const Read& read) {
  for (;;) {
    const auto before = find_checkpoints(path);
    try {
      return read();
    } catch (const std::runtime_error&) {
      if (find_checkpoints(path) == before) throw;
    }
  }
}

}  // namespace dshost::store
