// Where the ranks meet. The launcher binds the sockets, so no other program can take their ports.
#pragma once

#include <memory>
#include <string>

#include "host/descriptor.hpp"
#include "host/gate/gate.hpp"
#include "host/plan.hpp"

namespace dshost::host {

struct Rendezvous {
  std::string host;
  int port = 0;
  bool is_loopback = false;
  Descriptor listener;               // only in process 0 of a job with several ranks
  std::unique_ptr<gate::Gate> gate;  // only in a job of several processes
};

// The host that a job was given, or loopback if no other node must reach it.
std::string meeting_host(const Placement& placement);

// In a job of several processes, it waits for the others, and adds their agents to the plan's.
Rendezvous open_rendezvous(Plan& plan, const std::filesystem::path& logs);

}  // namespace dshost::host
