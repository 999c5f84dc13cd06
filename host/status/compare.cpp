#include "host/status/compare.hpp"

#include <set>

#include "host/base/error.hpp"
#include "host/status/checkpoint_list.hpp"
#include "host/status/display.hpp"
#include "host/status/finding.hpp"
#include "host/status/parting.hpp"
#include "host/status/run.hpp"

namespace dshost::host::status {
namespace {

// Each name with one value for each run, which is absent if that run lacks it.
using Values = std::vector<std::optional<json>>;
using SideBySide = std::map<std::string, Values>;

SideBySide side_by_side(const std::vector<json>& objects) {
  SideBySide all;
  for (size_t index = 0; index < objects.size(); ++index) {
    for (const auto& [name, value] : objects[index].items()) {
      all.try_emplace(name, objects.size()).first->second[index] = value;
    }
  }
  return all;
}

// What the core notes for an exact resume: the data's identity, the kernels, the ranks.
json conditions_of(const Run& run) {
  json conditions = member(run.summary, "conditions");
  if (conditions.is_null()) {
    for (ListedCheckpoint& newest : list_checkpoints(run.path, 1)) conditions = newest.conditions;
  }
  json flat = json::object();
  for (const char* part : {"result", "rounding"}) {
    if (member(conditions, part).is_object()) flat.update(conditions[part]);
  }
  return flat;
}

SideBySide differing_settings(const std::vector<Run>& runs) {
  std::vector<json> settings;
  std::vector<json> conditions;
  for (const Run& run : runs) {
    settings.push_back(run.settings());
    conditions.push_back(conditions_of(run));
  }
  SideBySide all = side_by_side(settings);
  // A run without a checkpoint has no conditions, which is no difference.
  if (std::ranges::none_of(conditions, [](const json& each) { return each.empty(); })) {
    all.merge(side_by_side(conditions));
  }
  std::erase_if(all, [](const auto& setting) {
    const Values& values = setting.second;
    return std::ranges::all_of(values, [&](const std::optional<json>& value) {
      return value.value_or(json()) == values.front().value_or(json());
    });
  });
  for (auto& [name, values] : all) {
    for (std::optional<json>& value : values) {
      if (value) value = unless_secret(name, *value);
    }
  }
  return all;
}

json best_metrics(const Run& run) {
  const Digest digest = digest_history(InputFile(run.path / kHistoryFile), "");
  json best = json::object();
  for (const auto& [name, metric] : digest.metrics) {
    const auto point = run.best(name, digest);
    if (point) best[name] = {{"step", point->step}, {"value", point->value}};
  }
  return best;
}

json compare_with_first(const Run& first, const Run& other) {
  const Parting parting =
      find_parting(InputFile(first.path / kHistoryFile), InputFile(other.path / kHistoryFile));
  const std::string hash = text_in(first.summary, "weights_hash");
  const std::string other_hash = text_in(other.summary, "weights_hash");
  const bool has_both = !hash.empty() && !other_hash.empty() && first.step == other.step;
  return {{"path", other.path.string()},
          {"step", or_null(parting.step)},
          {"last_equal_step", or_null(parting.last_equal_step)},
          {"metrics", parting.values},
          {"same_weights", has_both ? json(hash == other_hash) : json()}};
}

// With as many digits as it takes to tell them apart.
std::string two_values(double a, double b) {
  return number(a) != number(b) ? number(a) + " and " + number(b)
                                : json(a).dump() + " and " + json(b).dump();
}

std::string parting_text(const Run& first, const json& parting) {
  const auto step = count_in(parting, "step");
  const auto equal = count_in(parting, "last_equal_step");
  std::string text = printable(first.path.string() + " and " + text_in(parting, "path"));
  if (step) {
    text +=
        " first differ at step " + grouped(*step) +
        (equal ? "; they were equal at step " + grouped(*equal) : ", the first that both logged");
  } else {
    text +=
        equal ? " have equal metrics up to step " + grouped(*equal) + ", the last that both logged"
              : " have logged no metric at the same step";
  }
  text += ".\n";
  std::vector<Names> rows;
  for (const auto& [name, values] : parting["metrics"].items()) {
    rows.push_back({name, two_values(values[0], values[1])});
  }
  text += table(rows, "  ");
  if (parting["same_weights"] == true) text += "Their weights are the same.\n";
  if (parting["same_weights"] == false && !step)
    text += "Their weights differ, although their metrics do not.\n";
  return text;
}

void add_section(std::vector<Names>& rows, const std::string& title, const SideBySide& section,
                 std::string (*text_of)(const json&)) {
  if (section.empty()) return;
  rows.insert(rows.end(), {Names(), Names{title}});
  for (const auto& [name, values] : section) {
    Names& row = rows.emplace_back(Names{"  " + name});
    for (const auto& value : values) row.push_back(value ? text_of(*value) : "-");
  }
}

std::string comparison_text(const std::vector<Run>& runs, const SideBySide& settings,
                            const std::vector<json>& best, const json& partings) {
  std::vector<Names> rows{{""}, {"state"}, {"step"}};
  std::vector<json> latest;
  for (const Run& run : runs) {
    rows[0].push_back(run.path);
    rows[1].push_back(name_of(run.state));
    rows[2].push_back(run.step ? grouped(*run.step) : "-");
    latest.emplace_back(run.metrics);
  }
  add_section(rows, "settings", settings, value_text);
  add_section(rows, "latest", side_by_side(latest),
              [](const json& value) { return number(value); });
  add_section(rows, "best", side_by_side(best), [](const json& point) {
    return number(point["value"]) + " at step " + grouped(point["step"]);
  });
  std::string text = table(rows) + "\n";
  if (settings.empty()) text += "No recorded setting differs.\n";
  for (const Run& run : runs) {
    for (const std::string& file : run.damaged_files) {
      text += printable((run.path / file).string()) + " is damaged or cannot be read.\n";
    }
  }
  for (const json& parting : partings) text += parting_text(runs.front(), parting);
  return text;
}

}  // namespace

std::string compare_runs(const CommandLine& line) {
  if (line.operands.size() < 2) {
    throw UsageError("write `dshost compare RUN RUN...`, with two or more run directories");
  }
  std::vector<std::filesystem::path> paths;
  for (const std::string& operand : line.operands) paths.push_back(require_run(operand));
  std::vector<Run> runs = read_runs(paths, LifeProbe(kSkewInTables));
  mark_queued(runs);

  const SideBySide settings = differing_settings(runs);
  std::vector<json> best;
  json partings = json::array();
  for (const Run& run : runs) {
    best.push_back(best_metrics(run));
    if (&run != &runs.front()) partings.push_back(compare_with_first(runs.front(), run));
  }
  if (!line.has("json")) return comparison_text(runs, settings, best, partings);

  json report{{"settings", json::object()}, {"partings", partings}};
  for (size_t index = 0; index < runs.size(); ++index) {
    report["runs"].push_back(runs[index].describe());
    report["runs"].back()["best"] = best[index];
  }
  for (const auto& [name, values] : settings) {
    for (const auto& value : values) report["settings"][name].push_back(value.value_or(json()));
  }
  return json_text(report);
}

}  // namespace dshost::host::status
