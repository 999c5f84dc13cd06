#include "core/loop/agreement.hpp"

#include <torch/version.h>

#include "core/job.hpp"
#include "core/loop/continuity.hpp"

namespace dshost {
namespace {

using nlohmann::json;

json describe_command(const Job& job) {
  json all = job.settings;
  // These say how a node finds its plugins and its place, not what the run is.
  for (const char* name : {"devices", "threads", "model", "plugin", "no-plugin", "plugin-dir",
                           "node-rank", "rendezvous", "resume", "max-restarts"}) {
    all.erase(name);
  }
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

void check_that_ranks_agree(const Context& context) {
  std::string mine;
  json::to_cbor(describe_command(context.job), mine);
  const std::vector<std::string> all = context.ranks().gather(mine);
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
      context.warn_once("paths, which must lead to the same files," + heading + moved);
  }
}

}  // namespace dshost
