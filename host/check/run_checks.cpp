#include <fstream>

#include "host/check/checks.hpp"
#include "host/check/comparison.hpp"
#include "host/check/inspection.hpp"
#include "host/check/probe.hpp"
#include "host/check/verdict.hpp"

namespace dshost::host::check {
namespace {

namespace fs = std::filesystem;

constexpr const char* kKeepState =
    "write all that it carries from step to step in DSH_EVENT_SAVE, and read it in DSH_EVENT_LOAD";

// The inspector changes no result, so its run is also the one that others must equal.
Recipe first_run() { return {.name = "unbroken", .inspected = true}; }
Recipe broken_run() { return {.name = "resumed", .broken = true}; }

void probe(const Trials& trials, const char* what, const char* fix) {
  const Ending ending = trials.start({"check-probe", what, trials.plugin().path});
  if (ending.status != kProbePassed) throw Failed(ending.account, fix);
}

Differences compare(Trials& trials, const Recipe& first, const Recipe& second) {
  const fs::path expected = trials.finish(first);
  if (second.broken && checkpoints_of(expected).rbegin()->first <= trials.stop_step()) {
    throw Skipped("the run ends before it can be stopped at step " +
                  std::to_string(trials.stop_step()) + "; pass options under which it goes on");
  }
  return compare_runs(expected, trials.finish(second), trials.plugin().manifest.scope(),
                      trials.setup().ignored);
}

Names all_of(Differences found) {
  append(found.state, found.rest);
  return found.state;
}

void insist_on_none(const Names& differences, const std::string& cause, const std::string& fix) {
  if (!differences.empty()) throw Failed(cause + "\n" + some_of(differences, "\n"), fix);
}

std::string stopped(const Trials& trials) {
  return "a run stopped at step " + std::to_string(trials.stop_step()) + " and resumed";
}

}  // namespace

std::string check_load(Trials& trials) {
  probe(trials, "load",
        "link every library that it uses, such as -lm (-Wl,-z,defs insists on that), and leave "
        "all work to create");
  return "it loads, and its own libraries define all that it uses";
}

std::string check_entry(Trials& trials) {
  probe(trials, "entry",
        "return a static dsh_plugin with .size = DSH_PLUGIN_SIZE, create and get_interface");
  return "its table is complete";
}

std::string check_create(Trials& trials) {
  const Ending& ending = trials.attempt(first_run());
  if (!fs::exists(trials.findings())) {
    throw Failed(ending.account,
                 "fix its create function, or add the options that it needs to this command");
  }
  return "an instance is made";
}

std::string check_interfaces(Trials& trials) {
  check_create(trials);
  Names faults;
  std::ifstream findings(trials.findings());
  for (std::string line; std::getline(findings, line);) faults.push_back(line);
  if (std::erase(faults, inspection::kDone) == 0) {
    throw Failed("get_interface did not return: " + trials.attempt(first_run()).account,
                 "return NULL for any id that it does not know");
  }
  if (!faults.empty()) {
    throw Failed(join(faults, "\n"),
                 "compare whole ids, return NULL for all others, and give each table its "
                 "DSH_*_SIZE and every function that is not optional");
  }
  return "its tables are complete, and unknown ids get none";
}

std::string check_lifecycle(Trials& trials) {
  const int64_t steps = checkpoints_of(trials.finish(first_run())).rbegin()->first;
  return "it goes through a run of " + count_of(static_cast<int>(steps), "step") +
         ", and is destroyed";
}

std::string check_repeat(Trials& trials) {
  insist_on_none(all_of(compare(trials, first_run(), {.name = "repeated"})),
                 "two equal commands gave different runs",
                 "depend only on the run's seed, never on clocks, addresses or unset memory; if a "
                 "metric or key is meant to vary, pass --ignore NAME");
  return "the same command gives the same run";
}

std::string check_state(Trials& trials) {
  insist_on_none(compare(trials, first_run(), broken_run()).state,
                 stopped(trials) + " saves other state than an unbroken one", kKeepState);
  const Names keys = state_keys(trials.finish(first_run()), trials.plugin().manifest.scope());
  return keys.empty() ? "it saves none" : "kept across a stop: " + some_of(keys);
}

std::string check_resume(Trials& trials) {
  insist_on_none(compare(trials, first_run(), broken_run()).rest,
                 stopped(trials) + " differs from an unbroken one", kKeepState);
  return stopped(trials) + " equals an unbroken one";
}

std::string check_resume_on_ranks(Trials& trials) {
  if (trials.plugin().manifest.one_rank) throw Skipped("its manifest says that it runs one rank");
  const Recipe unbroken{.name = "unbroken-2", .ranks = 2};
  const Recipe resumed{.name = "resumed-2", .ranks = 2, .broken = true};
  insist_on_none(all_of(compare(trials, unbroken, resumed)),
                 "on two ranks, " + stopped(trials) + " differs from an unbroken one",
                 "save what differs between ranks with DSH_STATE_PER_RANK");
  return "a run on two ranks resumes exactly";
}

}  // namespace dshost::host::check
