// The socket on which the ranks meet. The launcher binds it, so no other program can take the port.
#pragma once

#include <string>

#include "host/descriptor.hpp"
#include "host/topology.hpp"

namespace dshost::host {

struct Rendezvous {
  std::string host;
  int port = 0;
  bool is_loopback = false;
  Descriptor listener;  // only in process 0 of a job with several ranks
};

// It listens beyond loopback only if other nodes must reach it.
Rendezvous open_rendezvous(const Topology& topology);

}  // namespace dshost::host
