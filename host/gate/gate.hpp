// Keeps strangers from the store of a job of several processes. A rank connects to its own
// launcher's door, which admits only that user's processes on that node. The launcher relays the
// connection to process 0's entrance, which asks for a key, and process 0 relays it to the store.
#pragma once

#include <chrono>
#include <filesystem>
#include <memory>
#include <string>

#include "host/base/descriptor.hpp"
#include "host/plan/topology.hpp"

namespace dshost::host::gate {

struct Invitation {
  Topology topology;
  std::string host;
  bool is_loopback = false;
  std::filesystem::path logs;
  std::string agent;  // see read_agent
  std::chrono::steady_clock::duration timeout{};
};

class Gate {
 public:
  // Returns once all of the job's launchers have met.
  explicit Gate(const Invitation& invitation);
  ~Gate();

  // Those of all the launchers.
  const Names& agents() const;
  // Where this process's ranks find the store. The address is also the one for their collectives.
  std::string door_address() const;
  int door_port() const;
  // Empty except in process 0.
  Descriptor store_socket();

  // It starts a thread, so call it after the last fork.
  void start_relaying();
  // For a forked rank, whose own children might otherwise keep the ports taken.
  void close_in_rank();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace dshost::host::gate
