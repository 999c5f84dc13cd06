#include "core/resume/same_command.hpp"

#include <torch/version.h>

#include "core/job/job.hpp"
#include "core/resume/conditions.hpp"

namespace dshost {
namespace {

using nlohmann::json;

json describe_command(const Job& job) {
  json all = job.shared_settings;
  all["command"] = std::array{"fit", "validate", "test", "predict"}.at(job.command);
  all["LibTorch"] = TORCH_VERSION;
  for (const JobPlugin& plugin : job.plugins) all["plugins"].push_back(plugin.name);

  json paths = json::object();
  for (const auto& [name, value] : all.items()) {
    if (value.is_string() && value.get<std::string>().starts_with('/')) paths[name] = value;
  }
  for (const auto& [name, value] : paths.items()) all[name] = "a path";
  return {{"settings", all}, {"paths", paths}};
}

}  // namespace

void require_same_command(const Job& job, const Ranks& ranks) {
  std::string mine;
  json::to_cbor(describe_command(job), mine);
  const std::vector<std::string> all = ranks.gather(mine);
  const json first = json::from_cbor(all.front());
  for (size_t rank = 1; rank < all.size(); ++rank) {
    if (all[rank] == all[rank - 1]) continue;
    const json other = json::from_cbor(all[rank]);
    const std::string heading = " differ between rank 0 and rank " + std::to_string(rank) + ":";
    const std::string changes = list_changes(first["settings"], other["settings"]);
    if (!changes.empty()) throw UsageError("settings" + heading + changes);
    // Nodes may mount the same files in different places, or have copies of their own.
    const std::string moved = list_changes(first["paths"], other["paths"]);
    if (!moved.empty())
      ranks.warn_once("these paths must lead to the same files, and they" + heading + moved);
  }
}

}  // namespace dshost
