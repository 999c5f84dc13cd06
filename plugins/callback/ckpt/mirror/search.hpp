// Finds a run among those that share a mirror.
#pragma once

#include <stdexcept>

#include "catalog.hpp"

namespace dshost::ckpt {

using Catalogs = std::map<std::string, Catalog>;  // by folder

// The folder that holds `run`, whose id is empty if it is lost, or nothing if it is a new run.
// Throws a UsageError where only the user can tell.
std::optional<std::string> identify(const Identity& run, const Catalogs& catalogs);

// What is known of a run before the mirror is asked.
struct Seeker {
  Identity run;
  std::optional<std::string> named;  // the folder that the user chose
  std::optional<int64_t> step;       // where it would go on from by itself
  bool has_checkpoints = false;      // intact or not
  bool is_restart = false;
  int64_t held_step = -1;  // the newest that this mirror is known to have received
};

struct Found {
  std::string folder;
  Catalog catalog;
};

// The mirror has answered, and the run must not start. Trying again would not help.
class LostCopyError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// Nothing if the mirror has no copy of the run, and there is no reason to think that it should.
std::optional<Found> find_run(Destination& destination, const Seeker& seeker,
                              const std::filesystem::path& scratch);

}  // namespace dshost::ckpt
