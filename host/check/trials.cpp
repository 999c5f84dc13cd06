#include "host/check/trials.hpp"

#include <dshost/sdk/subprocess.hpp>

#include "core/job/job.hpp"
#include "host/check/verdict.hpp"
#include "host/registry/default_plugins.hpp"

namespace dshost::host::check {
namespace {

namespace fs = std::filesystem;

// From dshost's report of the cause on, or else the end of whatever was printed.
std::string last_words(const std::string& errors) {
  constexpr size_t kLongest = 1500;
  constexpr std::string_view kReport = "dshost: error: ";
  const size_t report = errors.rfind(kReport);
  if (report != std::string::npos) return errors.substr(report + kReport.size(), kLongest);
  return errors.substr(errors.size() - std::min(errors.size(), kLongest));
}

std::string account_of(int status, const std::string& errors) {
  constexpr int kSignalBase = 128;
  std::string words = last_words(errors);
  if ((status == kExitFailed || status == kExitUsage) && !words.empty()) return words;
  return (status > kSignalBase ? "it crashed with " + describe_signal(status - kSignalBase)
                               : "it exited with status " + std::to_string(status)) +
         (words.empty() ? "" : "\n" + words);
}

// "optim." for optim.lr, and the whole of a name without a scope.
std::string scope_of(const std::string& flag) {
  const size_t dot = flag.find('.');
  return canonical(dot == std::string::npos ? flag : flag.substr(0, dot + 1));
}

}  // namespace

Trials::Trials(Setup setup, const StopSignals& signals)
    : setup_(std::move(setup)), signals_(signals) {}

Ending Trials::start(const Names& arguments) const {
  Names command{fs::read_symlink("/proc/self/exe").string()};
  append(command, arguments);
  // Within a job, a run would join its ranks, and could requeue it.
  Subprocess process(std::move(command), /*hidden_prefix=*/"SLURM_");
  const int64_t began = monotonic_ns();
  const std::optional<int> status = process.wait([&] {
    return signals_.first() != 0 ||
           static_cast<double>(monotonic_ns() - began) > setup_.time_limit * 1e9;
  });
  if (signals_.first() != 0) throw Interrupted();
  if (status) return {status, account_of(*status, process.errors())};
  return {.account = "it hung, or needs more than --time-limit " + to_text(setup_.time_limit) +
                     " (seconds)"};
}

std::optional<std::string> Trials::objection() const {
  Names words = arguments({.name = "dry"});
  words.emplace_back("--dry-run");
  const Ending ending = start(words);
  return ending.status == kExitUsage ? std::optional(ending.account) : std::nullopt;
}

const Ending& Trials::attempt(const Recipe& recipe) {
  if (!endings_.contains(recipe.name)) endings_.emplace(recipe.name, perform(recipe));
  return endings_.at(recipe.name);
}

fs::path Trials::finish(const Recipe& recipe) {
  const Ending& ending = attempt(recipe);
  if (ending.status == kExitFinished) return setup_.folder / recipe.name;
  if (ending.status == kExitUsage) {
    throw Failed(ending.account, "add the options that it needs to this command");
  }
  throw Failed(ending.account,
               "see the logs of the run " + quote(recipe.name) +
                   ", which --keep DIR keeps, or run its config.json in a debugger");
}

Ending Trials::perform(const Recipe& recipe) const {
  Names words = arguments(recipe);
  if (recipe.inspected) {
    words.insert(words.begin(), {"check-probe", "run", plugin().path, findings()});
  }
  if (!recipe.broken) return start(words);

  words.push_back("--stop-at-step=" + std::to_string(stop_step()));
  Ending first = start(words);
  if (first.status != kExitSuspended) return first;
  words.pop_back();
  Ending second = start(words);
  second.account.insert(0, "on resuming: ");
  return second;
}

bool Trials::user_gave(const std::string& flag) const {
  return std::ranges::any_of(setup_.flags,
                             [&](const Flag& each) { return canonical(each.name) == flag; });
}

std::map<std::string, std::string> Trials::default_settings() const {
  const Kind kind = plugin().manifest.kind;
  // The checkpoint just after the stop shows lost state before later steps can cover it up.
  std::map<std::string, std::string> settings{
      {"max-steps", std::to_string(setup_.steps)},
      {"max-epochs", std::to_string(setup_.steps)},
      {"threads", "1"},
      {"log-every", "1"},
      {"limit-train-batches", "4"},
      {"limit-val-batches", "2"},
      {"timeout", to_text(std::max(1.0, setup_.time_limit / 2))},
      {"ckpt.every-epochs", "0"},
      {"ckpt.permanent-every", std::to_string(stop_step() + 1)}};
  if (kind != Kind::kAccelerator && !plugin().is_compiled()) {
    settings["accelerator"] = kCpuAccelerator;
  }
  if (kind != Kind::kModel && kind != Kind::kData && !setup_.subject && !user_gave("accumulate")) {
    settings["global-batch-size"] = "14";
  }
  std::erase_if(settings, [&](const auto& each) { return user_gave(each.first); });
  return settings;
}

Names Trials::plugin_arguments(const Recipe& recipe) const {
  const Manifest& manifest = plugin().manifest;
  const fs::path installed = Installation::of_this_program().plugins;
  Names words;
  if (manifest.kind == Kind::kModel) {
    words = {setup_.reference};
  } else {
    words = {setup_.subject.value_or(installed / "check-subject.private"),
             "--plugin=" + setup_.reference};
  }
  const auto add = [&](const char* flag, const char* name) {
    if (manifest.name != name) words.push_back(std::string(flag) + name);
  };
  if (recipe.reference && manifest.name != kOneRankStrategy) {
    words.push_back("--no-plugin=" + manifest.name);
    add("--plugin=", kOneRankStrategy);
  }
  add("--plugin=", kCheckpointCallback);
  add("--no-plugin=", kProgressCallback);
  return words;
}

Names Trials::arguments(const Recipe& recipe) const {
  Names replaced;
  if (recipe.reference) replaced.push_back(canonical(plugin().manifest.scope()) + ".");
  std::map<std::string, std::string> settings = default_settings();
  for (const auto& [name, value] : recipe.settings) {
    replaced.push_back(scope_of(name));
    settings[name] = value;
  }
  // A --config file may say otherwise.
  settings.insert({{"resume", "auto"}, {"stop-at-step", "none"}, {"max-time", "none"}});
  settings["devices"] = std::to_string(recipe.ranks);
  settings["run-dir"] = setup_.folder / recipe.name;

  Names words = plugin_arguments(recipe);
  words.insert(words.begin(), "fit");
  for (const auto& [name, value] : settings) words.push_back("--" + name + "=" + value);
  for (const Flag& flag : setup_.flags) {
    if (contains(replaced, scope_of(flag.name))) continue;
    words.push_back("--" + flag.name + (flag.value ? "=" + *flag.value : ""));
  }
  return words;
}

}  // namespace dshost::host::check
