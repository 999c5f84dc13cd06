#include "core/resume/plugin_builds.hpp"

#include <c10/util/StringUtil.h>

#include <algorithm>
#include <set>

#include "core/job/kept_plugins.hpp"
#include "core/resume/sections.hpp"
#include "core/store/durable_file.hpp"

namespace dshost {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

PluginBuild build_of(const JobPlugin& plugin, int64_t step) {
  return {plugin.name, plugin.kind, plugin.version, plugin.hash, step};
}

std::optional<PluginBuild> latest(const std::vector<PluginBuild>& builds, const JobPlugin& plugin) {
  std::optional<PluginBuild> found;
  for (const PluginBuild& build : builds) {
    if (build.name == plugin.name && build.kind == plugin.kind) found = build;
  }
  return found;
}

std::string describe_change(const PluginBuild& before, const PluginBuild& now) {
  const auto show = [](const PluginBuild& build) {
    return build.version.empty() ? build.hash : build.version + " (" + build.hash + ")";
  };
  return c10::str("\n  the ", now.kind, " '", now.name, "': ", show(before), " -> ", show(now));
}

}  // namespace

void record_plugin_builds(const Job& job, const Ranks& ranks, LoopState& state,
                          MetricLog& metrics) {
  std::string changes;
  bool model_has_changed = false;
  for (const JobPlugin& plugin : job.plugins) {
    const std::optional<PluginBuild> before = latest(state.plugins, plugin);
    if (before && before->hash == plugin.hash) continue;
    state.plugins.push_back(build_of(plugin, state.step));
    if (!before) continue;
    changes += describe_change(*before, state.plugins.back());
    model_has_changed |= plugin.kind == "model";
  }
  if (changes.empty() || !ranks.leads()) return;
  ranks.host().warn(c10::str("these plugins are not the builds that trained the run up to step ",
                             state.step,
                             ", so it may differ from an unbroken one from here on:", changes));
  if (model_has_changed) metrics.add("model_changed_at_step", static_cast<double>(state.step), 1);
}

void warn_of_state_left_behind(const Job& job, const Ranks& ranks, const LoopState& state,
                               const store::Checkpoint& checkpoint) {
  const store::TensorSet saved = checkpoint.section(kSharedSection);
  std::set<std::string> names;
  for (const PluginBuild& build : state.plugins) {
    if (build.kind != "callback" ||
        std::ranges::count(job.plugins, build.name, &JobPlugin::name) > 0)
      continue;
    const auto is_its_own = [&](const auto& tensor) {
      return tensor.first.starts_with(build.name + "/") ||
             tensor.first.starts_with(build.name + ":");
    };
    if (std::ranges::any_of(saved.tensors(), is_its_own)) names.insert(build.name);
  }
  for (const std::string& name : names) {
    ranks.warn_once("the checkpoint holds the state of the plugin '" + name +
                    "', which is not loaded; later checkpoints will lack that state");
  }
}

std::vector<PluginBuild> compare_with_trained_builds(const Job& job, const Ranks& ranks,
                                                     const std::vector<PluginBuild>& trained) {
  std::vector<PluginBuild> builds;
  std::string changes;
  for (const JobPlugin& plugin : job.plugins) {
    if (plugin.kind != "model" && plugin.kind != "data") continue;
    builds.push_back(build_of(plugin, 0));
    const std::optional<PluginBuild> before = latest(trained, plugin);
    if (before && before->hash != plugin.hash) changes += describe_change(*before, builds.back());
  }
  if (!changes.empty()) {
    ranks.warn_once("these plugins are not the builds that trained the weights:" + changes);
  }
  return builds;
}

void keep_own_plugins(const Job& job) {
  const fs::path index_file = kept_plugins_index(job.run_dir);
  json index = json::array();
  for (const JobPlugin& plugin : job.plugins) {
    if (plugin.own_file.empty()) continue;
    index.push_back({{"name", plugin.name},
                     {"version", plugin.version},
                     {"hash", plugin.hash},
                     {"path", plugin.own_file.string()}});
    const fs::path copy = kept_plugin(job.run_dir, plugin.name, plugin.hash);
    // A build may have replaced or removed the file since it was loaded.
    if (fs::exists(copy) || !fs::exists(plugin.own_file) ||
        store::checksum_file(plugin.own_file) != plugin.hash) {
      continue;
    }
    store::make_directories(copy.parent_path());
    store::replace_through(
        copy, [&](const fs::path& temporary) { store::copy_contents(plugin.own_file, temporary); });
  }
  if (!fs::exists(index_file.parent_path())) return;
  const json object{{"plugins", index}};
  store::replace_file(index_file,
                      object.dump(2, ' ', false, json::error_handler_t::replace) + "\n");
}

}  // namespace dshost
