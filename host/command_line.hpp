// The command line, split into words. Settings are checked later, once the plugins are known.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "host/layers.hpp"

namespace dshost::host {

// In the order of DSH_FIT, DSH_VALIDATE, ...
inline Names run_commands() { return {"fit", "validate", "test", "predict"}; }
inline Names all_commands() {
  return {"fit", "validate", "test", "predict", "plugins", "help", "ckpt"};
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
  // The flags and MODEL of a run.
  Layer layer() const;
};

// `arguments` leaves out the program. Everything after `ckpt` is an operand.
CommandLine parse_command_line(const Names& arguments);

// The host's own flags of a run, without dashes, and the same as a help text.
Names host_flag_names();
std::string host_flags_help();

}  // namespace dshost::host
