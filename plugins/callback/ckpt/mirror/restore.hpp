// Finds a run among those that share a mirror, and brings it back.
#pragma once

#include "catalog.hpp"

namespace dshost::ckpt {

using Catalogs = std::map<std::string, Catalog>;  // by folder
using Warn = std::function<void(const std::string&)>;

// The folder that holds `run`, whose id is empty if it is lost, or nothing if it is a new run.
// Throws a UsageError where only the user can tell.
std::optional<std::string> identify(const Identity& run, const Catalogs& catalogs);

struct Found {
  std::string folder;
  Catalog catalog;
};

// For a run with nothing to resume from: the folder `named`, or else the one that `identify` picks.
std::optional<Found> find_run(Destination& destination, const Identity& run,
                              const std::optional<std::string>& named,
                              const std::filesystem::path& scratch, const Warn& warn);

// For a run with checkpoints: its own folder, if it has gone further elsewhere.
std::optional<Found> find_continuation(Destination& destination, const Identity& run,
                                       const std::filesystem::path& scratch);

// Fills `target` like a run directory.
void fetch_run(Destination& destination, Found found, const std::filesystem::path& target,
               const std::filesystem::path& scratch, const Warn& warn);

}  // namespace dshost::ckpt
