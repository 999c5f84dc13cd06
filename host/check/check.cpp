#include "host/check/check.hpp"

#include <array>
#include <boost/algorithm/string/replace.hpp>
#include <iomanip>
#include <map>

#include "core/job/job.hpp"
#include "host/base/error.hpp"
#include "host/check/checks.hpp"
#include "host/check/setup.hpp"
#include "host/check/verdict.hpp"

namespace dshost::host::check {
namespace {

struct Check {
  const char* name;
  std::string (*make)(Trials&);
  const char* rests_on = "";  // after that one's failure, it would only fail alike
  bool trains = true;
  bool is_for_strategies = false;
};

constexpr std::array kChecks{
    Check{"manifest", check_manifest, "", false},
    Check{"exports", check_exports, "", false},
    Check{"libtorch", check_libtorch, "", false},
    Check{"load", check_load, "", false},
    Check{"entry", check_entry, "load", false},
    Check{"create", check_create, "entry"},
    Check{"interfaces", check_interfaces, "create"},
    Check{"lifecycle", check_lifecycle, "interfaces"},
    Check{"repeat", check_repeat, "lifecycle"},
    Check{"state", check_state, "repeat"},
    Check{"resume", check_resume, "state"},
    Check{"resume-ranks", check_resume_on_ranks, "resume"},
    Check{"agreement", check_agreement, "lifecycle", true, true},
    Check{"agreement-ranks", check_agreement_on_ranks, "agreement", true, true}};

std::vector<Check> choose_checks(const CommandLine& line, const PluginFile& plugin) {
  const Names only = line.values("only");
  for (const Names& names : {only, line.values("skip")}) {
    for (const std::string& name : names) {
      if (contains(check_names(), name)) continue;
      throw UsageError("there is no check " + quote(name) +
                       suggest(name, check_names(), "; use " + either(check_names())));
    }
  }
  // Of a file that dshost refuses, no more can be known.
  if (!plugin.problem.empty()) return {kChecks.front()};
  std::vector<Check> chosen;
  for (const Check& check : kChecks) {
    if (check.is_for_strategies && plugin.manifest.kind != Kind::kStrategy) {
      if (contains(only, check.name)) throw UsageError(quote(check.name) + " is for strategies");
    } else if (only.empty() || contains(only, check.name)) {
      chosen.push_back(check);
    }
  }
  return chosen;
}

class Report {
 public:
  explicit Report(std::ostream& out) : out_(out) {}

  void pass(const Check& check, const std::string& seen) { add(passed_, "ok", check, seen); }
  void skip(const Check& check, const std::string& why) { add(skipped_, "skipped", check, why); }
  void fail(const Check& check, const std::string& cause, const std::string& fix) {
    add(failed_, "FAILED", check, cause + (fix.empty() ? "" : "\nfix: " + fix));
  }

  int conclude() {
    out_ << passed_ << " passed, " << failed_ << " failed, " << skipped_ << " skipped\n";
    return failed_ == 0 ? kExitFinished : kExitFailed;
  }

 private:
  static constexpr int kVerdictWidth = 9;
  static constexpr int kNameWidth = 17;

  void add(int& count, const char* verdict, const Check& check, const std::string& text) {
    ++count;
    const std::string indent(kVerdictWidth + kNameWidth, ' ');
    out_ << std::left << std::setw(kVerdictWidth) << verdict << std::setw(kNameWidth) << check.name
         << boost::replace_all_copy(text, "\n", "\n" + indent) << '\n'
         << std::flush;
  }

  std::ostream& out_;
  int passed_ = 0;
  int failed_ = 0;
  int skipped_ = 0;
};

int make_checks(const std::vector<Check>& checks, const Names& unwanted, Trials& trials,
                std::ostream& out) {
  Report report(out);
  std::map<std::string, std::string> failure_behind;
  for (const Check& check : checks) {
    if (const auto earlier = failure_behind.find(check.rests_on); earlier != failure_behind.end()) {
      failure_behind[check.name] = earlier->second;
      report.skip(check, earlier->second + " must pass first");
      continue;
    }
    try {
      if (contains(unwanted, check.name) && trials.plugin().problem.empty()) {
        throw Skipped("as --skip asked");
      }
      report.pass(check, check.make(trials));
    } catch (const Skipped& skipped) {
      report.skip(check, skipped.what());
    } catch (const Failed& failed) {
      failure_behind[check.name] = check.name;
      report.fail(check, failed.what(), failed.fix());
    } catch (const std::runtime_error& error) {
      // Such as a checkpoint that cannot be read, because a strategy left a part of it out.
      failure_behind[check.name] = check.name;
      report.fail(check, error.what(), "look at what the runs left, with --keep DIR");
    }
  }
  return report.conclude();
}

}  // namespace

Names check_names() {
  Names names;
  for (const Check& check : kChecks) names.emplace_back(check.name);
  return names;
}

int run_check(const CommandLine& line, const Registry& registry, const StopSignals& signals,
              std::ostream& out) {
  Setup setup = read_setup(line, registry);
  const std::vector<Check> checks = choose_checks(line, *setup.plugin);
  isolate_runs(registry, *setup.plugin);
  try {
    const Workspace workspace(line);
    setup.folder = workspace.path();
    Trials trials(std::move(setup), signals);
    if (std::ranges::any_of(checks, &Check::trains)) {
      if (fault_of_defaults(trials)) return make_checks({kChecks.front()}, {}, trials, out);
      if (const auto objection = trials.objection()) throw UsageError(*objection);
    }
    return make_checks(checks, line.values("skip"), trials, out);
  } catch (const Interrupted&) {
    return kExitInterrupted;
  }
}

}  // namespace dshost::host::check
