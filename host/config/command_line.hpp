// The command line, split into words. Settings are checked later, once the plugins are known.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "host/config/layers.hpp"

namespace dshost::host {

// In the order of DSH_FIT, DSH_VALIDATE, ...
inline Names run_commands() { return {"fit", "validate", "test", "predict"}; }
// Those that only read run directories.
inline Names status_commands() { return {"status", "runs", "compare"}; }
inline Names all_commands() {
  return {"fit",   "validate", "test", "predict", "status", "runs", "compare",
          "rerun", "plugins",  "help", "ckpt",    "pack",   "new",  "check"};
}
// With those that only programs use.
inline Names reserved_commands() {
  Names names = all_commands();
  names.insert(names.end(), {"complete", "check-probe"});
  return names;
}

struct Flag {
  std::string name;
  std::optional<std::string> value;
  bool is_setting = false;  // rather than one of the host's own, such as --plugin
  // The value was the next word. After a switch, that word may really be MODEL.
  bool took_next_word = false;
};

struct CommandLine {
  std::string command;  // empty if left out, which means fit
  Names operands;
  std::vector<Flag> flags;

  bool has(const std::string& name) const;
  Names values(const std::string& name) const;
  bool is_fit() const { return command.empty() || command == "fit"; }
  // The flags and MODEL of a run.
  Layer layer() const;
};

// `arguments` leaves out the program. Everything after `ckpt`, `pack` or `complete` is an operand.
CommandLine parse_command_line(const Names& arguments);

// The host's own flags of a run, and those of `dshost check`, as help texts.
std::string host_flags_help();
std::string check_flags_help();
std::string status_flags_help(const std::string& command);

// The host's own flags of any command, without dashes, and whether one of them takes no value.
Names flag_names(const std::string& command);
bool is_host_switch(const std::string& command, const std::string& name);

}  // namespace dshost::host
