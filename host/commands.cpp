#include "host/commands.hpp"

#include <cstdlib>
#include <functional>
#include <iostream>

#include "core/job/job.hpp"
#include "host/base/log.hpp"
#include "host/check/check.hpp"
#include "host/check/probe.hpp"
#include "host/ckpt/ckpt_command.hpp"
#include "host/completion/completion.hpp"
#include "host/launch/launcher.hpp"
#include "host/listing.hpp"
#include "host/new/project.hpp"
#include "host/pack/pack.hpp"
#include "host/plan/plan_text.hpp"
#include "host/rerun/rerun.hpp"
#include "host/status/compare.hpp"
#include "host/status/runs.hpp"
#include "host/status/status.hpp"

namespace dshost::host {
namespace {

void refuse_other_flags(const CommandLine& line) {
  const Names allowed_flags = flag_names(line.command);
  for (const Flag& flag : line.flags) {
    if (contains(allowed_flags, flag.name)) continue;
    throw UsageError("`dshost " + line.command + "` has no option " + quote("--" + flag.name) +
                     suggest(flag.name, allowed_flags, "", "--"));
  }
}

// The one operand of `plugins` or `help`, or nothing.
std::string checked_operand(const CommandLine& line) {
  refuse_other_flags(line);
  if (line.operands.size() > 1) {
    throw UsageError("`dshost " + line.command + "` takes one name, but " +
                     quote(line.operands[1]) + " is a second");
  }
  return line.operands.empty() ? "" : line.operands.front();
}

std::string list_plugins(const CommandLine& line) {
  const std::string filter = checked_operand(line);
  const Names kinds = line.values("kind");
  const Registry registry = plugins_in_reach(line);
  const auto files = matching_plugins(registry, filter,
                                      kinds.empty() ? std::nullopt : std::optional(kinds.back()));
  if (line.has("json")) return plugin_json(files);
  if (files.empty()) report(DSH_LOG_INFO, "no plugin matches");
  return plugin_table(files);
}

std::string help(CommandLine line) {
  // `dshost help --optim.lr` means `dshost help optim.lr`.
  if (line.operands.empty() && !line.flags.empty() && line.flags.back().is_setting) {
    line.operands.push_back(line.flags.back().name);
    line.flags.pop_back();
  }
  const std::string topic = checked_operand(line);
  const Registry registry = plugins_in_reach(line);
  if (topic == "check" || !registry.find(topic)) {
    if (topic.empty() || contains(all_commands(), topic) || contains(flag_names(""), topic)) {
      return command_help(topic, registry);
    }
    if (std::string text = option_help(topic, registry); !text.empty()) return text;
    if (topic.find('.') != std::string::npos) {
      throw UsageError("no installed plugin has the option " + quote(topic) +
                       suggest(topic, registry.option_names(),
                               "; `dshost help` lists a run's options, and `dshost help PLUGIN` "
                               "those of a plugin's name or path"));
    }
  }
  return plugin_help(*registry.get(topic));
}

// --help adds the options of the plugins that the rest of the line names.
std::string help_flag(const CommandLine& line) {
  const Registry registry = plugins_in_reach(line);
  std::string text = command_help(line.command, registry);
  if (contains(status_commands(), line.command) || contains({"new", "rerun"}, line.command)) {
    return text;  // their operands are not plugins
  }
  for (const Names& references : {line.values("plugin"), line.operands}) {
    for (const std::string& reference : references) {
      const PluginRef file = registry.find(reference);
      if (file && file->problem.empty()) text += "\n" + plugin_help(*file);
    }
  }
  return text;
}

// No scheduler is asked, since that would run a plugin's code.
std::string preview(const CommandLine& line) {
  const Request request = read_request(line);
  const Machine machine = Machine::probe();
  const std::optional<Placement> placement = read_placement(line, std::getenv);
  const Plan draft = make_plan(request, machine, placement);
  const auto job_run = job_directory(draft, draft.topology.placement);
  const Plan plan = job_run.empty() ? draft : make_plan(request, machine, placement, job_run);
  for (const std::string& warning : plan.warnings) report(DSH_LOG_WARNING, warning);
  return line.has("print-config") ? plan.settings.config_json() : describe_plan(plan);
}

std::string new_project(const CommandLine& line) {
  refuse_other_flags(line);
  return write_project(line.operands, plugins_in_reach(line));
}

std::string complete(const CommandLine& line) {
  const Names names = completions(line.operands);
  return names.empty() ? "" : join(names, "\n") + "\n";
}

std::string report_on_runs(const std::string& program, const CommandLine& line) {
  // Only as the first word does the command decide how the line is split.
  if (std::ranges::any_of(line.flags, [&](const Flag& flag) {
        return flag.is_setting && contains(flag_names(line.command), flag.name);
      })) {
    throw UsageError("write `dshost " + line.command + "` first, and its options after it");
  }
  refuse_other_flags(line);
  if (line.command == "status") return status::show_status(program, line);
  return line.command == "runs" ? status::list_runs(line) : status::compare_runs(line);
}

using Printer = std::function<std::string(const CommandLine&)>;

// Null unless the command ends by printing a text.
Printer printer_for(const std::string& program, const CommandLine& line) {
  if (line.has("help")) return help_flag;
  if (line.has("version")) {
    return [](const CommandLine& given) { return version_text(plugins_in_reach(given)); };
  }
  if (line.command == "pack")
    return [](const CommandLine& given) { return pack_model(given.operands); };
  if (line.command == "help") return help;
  if (line.command == "plugins") return list_plugins;
  if (line.command == "new") return new_project;
  if (line.command == "complete") return complete;
  if (contains(status_commands(), line.command)) return std::bind_front(report_on_runs, program);
  if (line.command == "check" || line.command == "rerun") return nullptr;
  return line.has("print-config") || line.has("dry-run") ? preview : nullptr;
}

int dispatch(const std::string& program, const Names& arguments, const StopSignals& signals) {
  if (arguments.empty()) throw UsageError("no MODEL was given; see `dshost --help`");
  const CommandLine line = parse_command_line(arguments);
  const Printer printer = printer_for(program, line);
  int status = kExitFinished;
  if (printer != nullptr) {
    signals.stand_down();
    std::cout << printer(line);
  } else if (line.command == "ckpt") {
    signals.stand_down();
    status = run_ckpt_command(line.operands, std::cout);
  } else if (line.command == "check") {
    status = check::run_check(line, plugins_in_reach(line), signals, std::cout);
    signals.stand_down();  // only now, so that its runs are ended and removed first
  } else if (line.command == "rerun") {
    return rerun(program, line, signals);
  } else if (line.command == "check-probe") {
    return check::run_probe(program, line.operands, signals);
  } else {
    return launch(program, read_request(line), signals);
  }
  if (!std::cout.flush()) throw_errno("cannot write to standard output");
  return status;
}

}  // namespace

int run_command(const std::string& program, const Names& arguments, const StopSignals& signals) {
  try {
    return dispatch(program, arguments, signals);
  } catch (const UsageError& error) {
    report(DSH_LOG_ERROR, error.what());
    return kExitUsage;
  } catch (const std::exception& error) {
    report(DSH_LOG_ERROR, error.what());
    return kExitFailed;
  }
}

}  // namespace dshost::host
