// Where the ranks meet. The launcher binds the sockets, so no other program can take their ports.
#pragma once

#include <memory>
#include <string>

#include "host/base/descriptor.hpp"
#include "host/gate/gate.hpp"
#include "host/plan/plan.hpp"

namespace dshost::host {

struct Rendezvous {
  std::string host;
  int port = 0;
  bool is_loopback = false;
  Descriptor listener;               // only in process 0 of a job with several ranks
  std::unique_ptr<gate::Gate> gate;  // only in a job of several processes
  Names agents;                      // of torchrun, in the whole job
};

// The host that a job was given, or loopback if no other node must reach it.
std::string meeting_host(const Placement& placement);

// In a job of several processes, it waits for the others. `agent` is this process's; see
// read_agent.
Rendezvous open_rendezvous(const Plan& plan, const std::filesystem::path& logs,
                           const std::optional<std::string>& agent);

}  // namespace dshost::host
