#include "host/commands.hpp"

#include <cstdlib>
#include <iostream>

#include "core/job.hpp"
#include "core/store/commands.hpp"
#include "host/check/check.hpp"
#include "host/check/probe.hpp"
#include "host/completion/completion.hpp"
#include "host/launcher.hpp"
#include "host/listing.hpp"
#include "host/log.hpp"
#include "host/new/project.hpp"
#include "host/nodes.hpp"
#include "host/plan.hpp"

namespace dshost::host {
namespace {

const char* plugin_path() { return std::getenv("DSHOST_PLUGIN_PATH"); }

Registry scan_plugins(const CommandLine& line) {
  return plugins_in_reach(line.values("plugin-dir"), Installation::of_this_program(),
                          plugin_path());
}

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
  const Registry registry = scan_plugins(line);
  const auto files = matching_plugins(registry, filter,
                                      kinds.empty() ? std::nullopt : std::optional(kinds.back()));
  if (line.has("json")) return plugin_json(files);
  if (files.empty()) report(DSH_LOG_INFO, "no plugin matches");
  return plugin_table(files);
}

std::string help(const CommandLine& line) {
  const std::string topic = checked_operand(line);
  const Registry registry = scan_plugins(line);
  if (topic == "check") return check_help();
  if (topic.empty() || (contains(all_commands(), topic) && !registry.find(topic))) {
    return general_help(registry);
  }
  return plugin_help(*registry.get(topic));
}

// --help adds the options of the plugins that the rest of the line names.
std::string help_flag(const CommandLine& line) {
  const Registry registry = scan_plugins(line);
  std::string text = line.command == "check" ? check_help() : general_help(registry);
  for (const Names& references : {line.values("plugin"), line.operands}) {
    for (const std::string& reference : references) {
      const PluginRef file = registry.find(reference);
      if (file && file->problem.empty()) text += "\n" + plugin_help(*file);
    }
  }
  return text;
}

Request request_for(const CommandLine& line) {
  return read_request(line, Installation::of_this_program(), plugin_path());
}

std::string preview(const CommandLine& line) {
  const Plan plan =
      make_plan(request_for(line), Machine::probe(), read_placement(line, std::getenv));
  for (const std::string& warning : plan.warnings) report(DSH_LOG_WARNING, warning);
  return line.has("print-config") ? plan.settings.config_json() : describe_plan(plan);
}

std::string new_project(const CommandLine& line) {
  refuse_other_flags(line);
  return write_project(line.operands, scan_plugins(line));
}

std::string complete(const CommandLine& line) {
  const Names names = completions(line.operands, Installation::of_this_program(), plugin_path());
  return names.empty() ? "" : join(names, "\n") + "\n";
}

using Printer = std::string (*)(const CommandLine&);

// Null unless the command ends by printing a text.
Printer printer_for(const CommandLine& line) {
  if (line.has("help")) return help_flag;
  if (line.has("version")) {
    return [](const CommandLine& given) { return version_text(scan_plugins(given)); };
  }
  if (line.command == "help") return help;
  if (line.command == "plugins") return list_plugins;
  if (line.command == "new") return new_project;
  if (line.command == "complete") return complete;
  if (line.command == "check") return nullptr;
  return line.has("print-config") || line.has("dry-run") ? preview : nullptr;
}

int dispatch(const std::string& program, const Names& arguments, const StopSignals& signals) {
  if (arguments.empty()) throw UsageError("no MODEL was given; see `dshost --help`");
  const CommandLine line = parse_command_line(arguments);
  const Printer printer = printer_for(line);
  int status = kExitFinished;
  if (printer != nullptr) {
    signals.stand_down();
    std::cout << printer(line);
  } else if (line.command == "ckpt") {
    signals.stand_down();
    status = store::run_ckpt_command(line.operands, std::cout);
  } else if (line.command == "check") {
    status = check::run_check(line, scan_plugins(line), signals, std::cout);
    signals.stand_down();  // only now, so that its runs are ended and removed first
  } else if (line.command == "check-probe") {
    return check::run_probe(program, line.operands, signals);
  } else {
    return launch(program, request_for(line), signals);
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
