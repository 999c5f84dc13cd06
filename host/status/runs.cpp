#include "host/status/runs.hpp"

#include <cmath>
#include <dshost/sdk/run_layout.hpp>
#include <functional>
#include <ranges>
#include <set>
#include <sstream>

#include "host/base/error.hpp"
#include "host/base/log.hpp"
#include "host/status/display.hpp"
#include "host/status/finding.hpp"

namespace dshost::host::status {
namespace {

namespace fs = std::filesystem;

// A Trainer's hyperparameters are recorded as Python writes them, and must sort as numbers.
json as_number_if_possible(json value) {
  if (!value.is_string()) return value;
  const auto& text = value.get_ref<const std::string&>();
  const bool may_be = text.find_first_not_of("0123456789+-.e") == std::string::npos;
  json parsed = may_be ? json::parse(text, nullptr, /*allow_exceptions=*/false) : json();
  return parsed.is_number() ? parsed : value;
}

// What a column is sorted by. Nothing if the run has no such metric or setting.
std::optional<json> value_of(const Run& run, const std::string& column) {
  if (column == "run") return run.path.string();
  if (column == "model") return or_null(run.model());
  if (column == "state") return static_cast<int>(run.state);
  if (column == "step") return or_null(run.step);
  if (column == "left") return or_null(run.seconds_left());
  if (column == "changed") return or_null(run.changed_at);
  if (column == "score") return or_null(number_in(run.trial, "score"));
  if (const auto found = run.metrics.find(column); found != run.metrics.end()) return found->second;
  const json settings = run.settings();
  for (const std::string& name : {column, canonical(column)}) {
    if (settings.contains(name)) return as_number_if_possible(unless_secret(name, settings[name]));
  }
  return std::nullopt;
}

std::string cell(const Run& run, const std::string& column) {
  const std::optional<json> value = value_of(run, column);
  if (!value || (value->is_null() && contains(own_columns(), column))) return "-";
  if (column == "state") {
    const std::string verdict = text_in(run.trial, "state");
    return name_of(run.state) + (contains({"pruned", "diverged"}, verdict) ? ", " + verdict : "");
  }
  if (column == "step") {
    const bool is_short = run.planned_steps > run.step;
    return grouped(*value) + (is_short ? "/" + grouped(run.planned_steps.value_or(0)) : "");
  }
  if (column == "left") return duration(*value);
  if (column == "changed") return ago(*value);
  return value->is_number_float() ? number(*value) : value_text(*value);
}

bool any_has(const std::vector<Run>& runs, const std::string& column) {
  return std::ranges::any_of(
      runs, [&](const Run& run) { return !value_of(run, column).value_or(json()).is_null(); });
}

// No error, since the runs may simply not have been validated yet.
void warn_if_unknown(const std::vector<Run>& runs, const std::string& column) {
  const auto has_it = [&](const Run& run) { return value_of(run, column).has_value(); };
  if (runs.empty() || std::ranges::any_of(runs, has_it)) return;
  std::set<std::string> names;
  for (const Run& run : runs) {
    for (const auto& [name, value] : run.metrics) names.insert(name);
    const json settings = run.settings();
    for (const auto& [name, value] : settings.items()) names.insert(name);
  }
  Names known = own_columns();
  known.insert(known.end(), names.begin(), names.end());
  report(DSH_LOG_WARNING,
         printable("none of these runs has a metric or setting " + quote(column) +
                   suggest(column, known, "; `dshost status RUN` lists a run's metrics")));
}

// Equal runs keep their order. Those whose key is null or NaN come last in either direction.
void sort_runs(std::vector<Run>& runs, const std::function<json(const Run&)>& key_of,
               bool descending) {
  const auto precedes = [&](const json& a, const json& b) {
    if (a.is_null() || b.is_null()) return !a.is_null();
    return descending ? b < a : a < b;
  };
  std::multimap<json, Run, decltype(precedes)> sorted(precedes);
  for (Run& run : runs) {
    json key = key_of(run);
    if (key.is_number_float() && std::isnan(key.get<double>())) key = nullptr;
    sorted.emplace(std::move(key), std::move(run));
  }
  runs.clear();
  for (auto& [key, run] : sorted) runs.push_back(std::move(run));
}

void sort_by(std::vector<Run>& runs, const std::string& column, bool descending) {
  sort_runs(
      runs, [&](const Run& run) { return value_of(run, column).value_or(json()); }, descending);
}

// As dshost-tune ranks them: a trial that ran to its end beats any other.
void sort_trials(std::vector<Run>& trials) {
  if (trials.empty()) return;
  sort_by(trials, "score", text_in(trials.front().search, "mode") == "max");
  const auto place = [](const Run& run) {
    const std::string verdict = text_in(run.trial, "state");
    if (verdict == "finished") return 0;
    return verdict == "failed" || verdict == "diverged" ? 2 : 1;
  };
  sort_runs(trials, place, /*descending=*/false);
}

Names choose_columns(const std::vector<Run>& runs, bool are_trials, const Names& wanted) {
  Names usual{"run", "model", "state", "step", "left", "train/loss", "val/loss"};
  if (are_trials) {
    usual = {"run", "state", "step", "left", "score"};
    for (const Run& run : runs) {
      const json& searched = member(run.trial, "params");
      if (!searched.is_object()) continue;
      for (const auto& [name, value] : searched.items()) {
        if (!contains(usual, name)) usual.push_back(name);
      }
    }
  }
  Names columns;
  for (const std::string& column : usual) {
    if (any_has(runs, column)) columns.push_back(column);
  }
  for (const std::string& column : wanted) {
    if (column != "changed" && !contains(columns, column)) columns.push_back(column);
  }
  columns.emplace_back("changed");
  return columns;
}

std::string run_table(const std::vector<Run>& runs, const Names& columns) {
  if (runs.empty()) return "";
  std::vector<Names> rows{columns};
  for (const Run& run : runs) {
    Names& row = rows.emplace_back();
    for (const std::string& column : columns) row.push_back(cell(run, column));
  }
  return table(rows);
}

Names listed(const CommandLine& line, const std::string& flag) {
  Names items;
  for (const std::string& value : line.values(flag)) {
    std::istringstream list(value);
    for (std::string item; std::getline(list, item, ',');) items.push_back(item);
  }
  return items;
}

void keep_states(std::vector<Run>& runs, const Names& states) {
  for (const std::string& state : states) {
    if (contains(state_names(), state)) continue;
    throw UsageError("--state: " + quote(state) + " is not a state" +
                     suggest(state, state_names(), "; use " + either(state_names())));
  }
  if (states.empty()) return;
  std::erase_if(runs, [&](const Run& run) { return !contains(states, name_of(run.state)); });
}

fs::path choose_root(const CommandLine& line) {
  if (line.operands.size() > 1) {
    throw UsageError("`dshost runs` takes one folder, and finds all the runs below it; " +
                     quote(line.operands[1]) + " is a second");
  }
  if (!line.operands.empty()) return require_folder(line.operands.front());
  std::error_code absent;
  return require_folder(fs::is_directory("runs", absent) ? "runs" : ".");
}

}  // namespace

std::string list_runs(const CommandLine& line) {
  const fs::path root = choose_root(line);
  std::vector<Run> runs = read_runs(find_runs(root), LifeProbe(kSkewInTables));
  mark_queued(runs);
  const Names keys = listed(line, "sort");
  Names wanted = listed(line, "column");
  append(wanted, keys);
  for (const std::string& column : wanted) warn_if_unknown(runs, column);
  keep_states(runs, listed(line, "state"));

  const bool are_trials = is_search(root);
  const bool reverses = line.has("reverse");
  if (are_trials) sort_trials(runs);
  if (keys.empty() && reverses) std::ranges::reverse(runs);
  for (const std::string& key : std::views::reverse(keys)) sort_by(runs, key, reverses);

  if (!line.has("json")) {
    if (runs.empty()) {
      report(DSH_LOG_INFO, std::string("there is no ") + (line.has("state") ? "such " : "") +
                               "run in " + printable(root.string()));
    }
    return run_table(runs, choose_columns(runs, are_trials, wanted));
  }
  json list = json::array();
  for (const Run& run : runs) {
    json settings = json::object();
    for (const std::string& column : wanted) {
      if (contains(own_columns(), column) || run.metrics.contains(column)) continue;
      if (const auto value = value_of(run, column)) settings[column] = *value;
    }
    list.push_back(run.describe());
    list.back()["settings"] = settings;
  }
  return json_text(list);
}

std::string rank_trials(std::vector<Run>& trials) {
  sort_trials(trials);
  return run_table(trials, choose_columns(trials, /*are_trials=*/true, {}));
}

}  // namespace dshost::host::status
