// What process 0 leaves in the run directory for the job's other launchers. Only its user can read
// it, so to know it is to belong to the job.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "host/plan/topology.hpp"

namespace dshost::host::gate {

struct Pass {
  std::string key = make_key();          // which each connection to process 0 begins with
  std::string countersign = make_key();  // by which process 0 shows that it is no stranger
  std::string address;                   // of process 0; empty if it does not know its own
  int port = 0;

  static std::string make_key();
};

// Named by the job, since another may have been given the same directory by mistake.
std::filesystem::path pass_file(const std::filesystem::path& logs, const Placement& placement);

void write_pass(const std::filesystem::path& file, const Pass& pass);

std::optional<Pass> read_pass(const std::filesystem::path& file);

}  // namespace dshost::host::gate
