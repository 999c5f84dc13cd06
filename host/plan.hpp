// A run that has passed every check that needs no plugin code.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "host/request.hpp"
#include "host/settings.hpp"
#include "host/topology.hpp"

namespace dshost::host {

struct Plan {
  std::string command;
  PluginRef core;
  std::vector<Choice> plugins;  // in the order of Job::plugins
  Settings settings;            // run-dir is unset unless the user chose it
  Topology topology;
  Names warnings;
  std::string site_record;                            // for a run directory that is new
  std::map<std::string, std::string> plugin_origins;  // of those that a layer names, by name
  Names agents;  // of torchrun: this process's, and all of the job's once the launchers have met

  const Manifest& model() const { return plugins.at(1).manifest(); }
};

// Without a placement, the cluster plugins have yet to be asked. Creates and loads nothing.
Plan make_plan(const Request& request, const Machine& machine,
               const std::optional<Placement>& placement = {});

// What --dry-run prints.
std::string describe_plan(const Plan& plan);

// The command line again, for a shell: with --run-dir, without transient and secret options.
std::string resume_command(const std::string& program, const Request& request, const Plan& plan);

}  // namespace dshost::host
