#include "core/store/layout.hpp"

#include <algorithm>
#include <charconv>
#include <dshost/sdk/checkpoint_link.hpp>
#include <dshost/sdk/run_layout.hpp>
#include <system_error>

namespace dshost::store {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kStepPrefix = "step-";
constexpr size_t kStepDigits = 8;

}  // namespace

std::string step_name(int64_t step) {
  std::string digits = std::to_string(step);
  digits.insert(0, kStepDigits - std::min(kStepDigits, digits.size()), '0');
  return std::string(kStepPrefix) + digits;
}

std::optional<int64_t> parse_step_name(std::string_view name) {
  if (!name.starts_with(kStepPrefix)) return std::nullopt;
  int64_t step = -1;
  std::from_chars(name.data() + kStepPrefix.size(), name.data() + name.size(), step);
  return step >= 0 && step_name(step) == name ? std::optional(step) : std::nullopt;
}

std::string section_file(const std::string& section, int32_t rank) {
  return section + (rank == 0 ? "" : ".rank-" + std::to_string(rank)) + ".safetensors";
}

std::optional<std::string> section_of(std::string_view file) {
  if (!file.ends_with(".safetensors") || file.find('/') != std::string_view::npos) {
    return std::nullopt;
  }
  return std::string(file.substr(0, file.find('.')));
}

bool stays_inside(std::string_view name) {
  if (name.find('\0') != std::string_view::npos) return false;
  for (;;) {
    const size_t slash = name.find('/');
    const std::string_view part = name.substr(0, slash);
    if (part.empty() || part == "." || part == "..") return false;
    if (slash == std::string_view::npos) return true;
    name.remove_prefix(slash + 1);
  }
}

std::vector<std::string> list_names(const fs::path& folder) {
  std::error_code cause;
  const fs::directory_iterator entries(folder, cause);
  if (cause == std::errc::no_such_file_or_directory) return {};
  if (cause) throw std::system_error(cause, "cannot read the folder " + folder.string());
  std::vector<std::string> names;
  for (const auto& entry : entries) names.push_back(entry.path().filename().string());
  std::ranges::sort(names);
  return names;
}

std::map<int64_t, fs::path> find_steps(const fs::path& folder) {
  std::map<int64_t, fs::path> steps;
  for (const std::string& name : list_names(folder)) {
    if (const auto step = parse_step_name(name)) {
      steps[*step] = folder / name;
    } else if (name.starts_with(kReplacedPrefix)) {
      const auto replaced = parse_step_name(std::string_view(name).substr(kReplacedPrefix.size()));
      if (replaced) steps.try_emplace(*replaced, folder / name);
    }
  }
  return steps;
}

std::vector<fs::path> find_checkpoints(const fs::path& given) {
  const fs::path path = follow_checkpoint_link(given);
  if (!fs::is_directory(path)) return {};
  // The name counts too, so that a lost manifest is reported as damage.
  if (fs::exists(path / kCheckpointManifestFile) ||
      parse_step_name(fs::canonical(path).filename().string())) {
    return {path};
  }
  const fs::path nested = path / kCheckpointsFolder;
  std::vector<fs::path> found;
  for (const auto& [step, folder] : find_steps(fs::is_directory(nested) ? nested : path)) {
    found.push_back(folder);
  }
  return found;
}

}  // namespace dshost::store
