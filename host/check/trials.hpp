// The processes of one `dshost check`. Each run is made once, however many checks look at it.
#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>

#include "host/base/signals.hpp"
#include "host/config/command_line.hpp"
#include "host/registry/registry.hpp"

namespace dshost::host::check {

struct Setup {
  PluginRef plugin;
  std::string reference;  // its path, or the name or alias that was given
  std::optional<std::string> subject;
  std::vector<Flag> flags;  // the user's, for every run
  Names ignored;
  Names known_options;  // of the core and of every plugin in reach, by full name
  int64_t steps = 0;
  double time_limit = 0;
  std::filesystem::path folder;
};

struct Recipe {
  std::string name;  // of its run directory
  int ranks = 1;
  bool inspected = false;  // see inspector.cpp
  bool broken = false;     // it stops at stop_step(), and a second process finishes it
  bool reference = false;  // the strategy `single` takes the plugin's place
  // These replace the user's flags of the same name or scope.
  std::map<std::string, std::string> settings;
};

// How a process ended.
struct Ending {
  std::optional<int> status;  // none if it hung
  std::string account;        // the same, and its last words, for a message
};

class Trials {
 public:
  Trials(Setup setup, const StopSignals& signals);

  const Setup& setup() const { return setup_; }
  const PluginFile& plugin() const { return *setup_.plugin; }
  // In the middle of one of the built-in model's epochs, unless the user chose the length.
  int64_t stop_step() const { return setup_.steps / 2 + 1; }

  // Starts dshost with these arguments, and waits no longer than the time limit.
  Ending start(const Names& arguments) const;
  // What dshost says against the runs' options, if anything.
  std::optional<std::string> objection() const;

  const Ending& attempt(const Recipe& recipe);
  // The run's directory. Throws Failed unless it finished.
  std::filesystem::path finish(const Recipe& recipe);
  // The inspector's file.
  std::filesystem::path findings() const { return setup_.folder / "findings.txt"; }

 private:
  Ending perform(const Recipe& recipe) const;
  Names arguments(const Recipe& recipe) const;
  Names plugin_arguments(const Recipe& recipe) const;
  std::map<std::string, std::string> default_settings() const;
  bool user_gave(const std::string& flag) const;

  Setup setup_;
  const StopSignals& signals_;
  std::map<std::string, Ending> endings_;
};

}  // namespace dshost::host::check
