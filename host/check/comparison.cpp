#include "host/check/comparison.hpp"

#include <dshost/sdk/run_layout.hpp>
#include <fstream>
#include <optional>
#include <set>

#include "core/store/layout.hpp"
#include "host/check/verdict.hpp"
#include "host/ckpt/diff.hpp"

namespace dshost::host::check {
namespace {

namespace fs = std::filesystem;

// The plugin's own key within a tensor's name, which is state/SCOPE/KEY or ranks/RANK/SCOPE/KEY.
std::optional<std::string> own_key(std::string name, const std::string& scope) {
  const auto drop_part = [&] { name.erase(0, name.find('/') + 1); };
  if (name.starts_with("ranks/")) {
    drop_part();
  } else if (!name.starts_with("state/")) {
    return std::nullopt;
  }
  drop_part();
  // A model with several optimizers has the scopes optim.NAME, and there is also SCOPE:training.
  if (!name.starts_with(scope) || name.find_first_of("/.:", scope.size()) != scope.size()) {
    return std::nullopt;
  }
  drop_part();
  return name;
}

Names compare_histories(History first, History second, const Names& ignored) {
  for (const auto& [key, value] : first) second.try_emplace(key, "absent");
  Names lines;
  std::optional<int64_t> earliest;
  for (const auto& [key, value] : second) {
    const auto& [step, name] = key;
    const std::string& expected = first.try_emplace(key, "absent").first->second;
    if (expected == value || contains(ignored, name) || step != earliest.value_or(step)) continue;
    earliest = step;
    lines.push_back("step " + std::to_string(step) + ": metric " + name + ": " + expected + " -> " +
                    value);
  }
  return lines;
}

Differences compare_checkpoints(const store::Checkpoint& first, const store::Checkpoint& second,
                                const std::string& scope, const Names& ignored) {
  const std::string step = "step " + std::to_string(first.info().step) + ": ";
  Differences found;
  for (const Difference& difference : find_differences(first, second)) {
    const std::optional<std::string> key = own_key(difference.name, scope);
    if (contains(ignored, key.value_or(difference.name))) continue;
    (key ? found.state : found.rest).push_back(step + difference.text());
  }
  return found;
}

}  // namespace

History read_history(const fs::path& run) {
  History history;
  std::ifstream file(run / "metrics.jsonl");
  for (std::string line; std::getline(file, line);) {
    const auto row = nlohmann::json::parse(line);
    for (const auto& [name, value] : row.items()) {
      if (name == "step" || name.starts_with("time/")) continue;
      std::string& text = history[{row.at("step").get<int64_t>(), name}];
      text += (text.empty() ? "" : ", ") + value.dump();
    }
  }
  return history;
}

std::map<int64_t, fs::path> checkpoints_of(const fs::path& run) {
  auto found = store::find_steps(run / kCheckpointsFolder);
  if (found.empty()) {
    throw Failed("the run " + quote(run.filename().string()) + " left no checkpoint to compare",
                 "leave the plugin `ckpt` in the runs, and let it save");
  }
  return found;
}

Differences compare_runs(const fs::path& first, const fs::path& second, const std::string& scope,
                         const Names& ignored) {
  const auto ours = checkpoints_of(first);
  const auto theirs = checkpoints_of(second);
  Differences earliest;
  for (const auto& [step, path] : ours) {
    // If the runs ended at different steps, their last checkpoints say so.
    const bool is_last = step == ours.rbegin()->first;
    if (!is_last && !theirs.contains(step)) continue;
    Differences found = compare_checkpoints(
        store::Checkpoint(path),
        store::Checkpoint(is_last ? theirs.rbegin()->second : theirs.at(step)), scope, ignored);
    if (earliest.state.empty()) earliest.state = std::move(found.state);
    if (earliest.rest.empty()) earliest.rest = std::move(found.rest);
  }
  const Names metrics = compare_histories(read_history(first), read_history(second), ignored);
  earliest.rest.insert(earliest.rest.begin(), metrics.begin(), metrics.end());
  return earliest;
}

Names state_keys(const fs::path& run, const std::string& scope) {
  const store::Checkpoint last(checkpoints_of(run).rbegin()->second);
  std::set<std::string> keys;
  for (const std::string& section : last.section_names()) {
    const store::TensorSet set = last.section(section);
    for (const auto& [name, tensor] : set.tensors()) {
      if (const auto key = own_key(section + "/" + name, scope)) keys.insert(*key);
    }
  }
  return {keys.begin(), keys.end()};
}

}  // namespace dshost::host::check
