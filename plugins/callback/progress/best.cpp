#include "best.hpp"

#include <dshost/sdk/checkpoint_link.hpp>
#include <dshost/sdk/run_layout.hpp>
#include <fstream>
#include <nlohmann/json.hpp>

namespace dshost::progress {

std::optional<Best> find_best(const std::filesystem::path& run_directory) {
  std::error_code absent;
  Best best{.path = std::filesystem::canonical(
                follow_checkpoint_link(run_directory / kCheckpointsFolder / kBestLink), absent)};
  if (absent) return std::nullopt;

  auto manifest = nlohmann::json::parse(std::ifstream(best.path / kCheckpointManifestFile), nullptr,
                                        /*allow_exceptions=*/false);
  if (!manifest.is_object() || !manifest["step"].is_number()) return best;
  best.step = manifest["step"];
  for (const auto& [name, value] : manifest["metrics"].items()) {
    if (value.is_number()) best.metrics[name] = value;
  }
  return best;
}

}  // namespace dshost::progress
