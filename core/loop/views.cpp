#include "core/loop/views.hpp"

#include <algorithm>

namespace dshost {
namespace {

namespace fs = std::filesystem;

bool holds_our_events(const fs::path& folder) {
  std::error_code absent;
  return std::ranges::any_of(fs::recursive_directory_iterator(
                                 folder, fs::directory_options::skip_permission_denied, absent),
                             [](const fs::directory_entry& entry) {
                               const std::string name = entry.path().filename();
                               return name.starts_with("events.out.tfevents.") &&
                                      name.find(".dshost.") != std::string::npos;
                             });
}

}  // namespace

std::vector<const char*> find_views(const fs::path& run_directory) {
  const auto has = [&](const char* name) {
    std::error_code absent;
    return fs::exists(run_directory / name, absent);
  };
  std::vector<const char*> names;
  if (has("metrics.csv") && has("metrics.jsonl")) names.push_back("metrics.csv");
  if (has("media/index.jsonl")) names.push_back("media");
  if (holds_our_events(run_directory / "tensorboard")) names.push_back("tensorboard");
  return names;
}

}  // namespace dshost
