// The life of one forked rank.
#pragma once

#include <atomic>

#include "core/job/job.hpp"
#include "host/launch/rendezvous.hpp"
#include "host/launch/run_directory.hpp"
#include "host/plan/plan.hpp"

namespace dshost::host {

// A rank's part of the memory that it shares with the launcher.
struct RankPage {
  RankStatus status;
  // It reached its proper end. Without this, exit status 0 means that a plugin called exit.
  std::atomic<bool> returned{false};
};

struct RankSetup {
  const Plan& plan;
  const RunDirectory& directory;
  Rendezvous& rendezvous;
  const std::atomic<int32_t>& stop_signal;
  int index;  // among this process's ranks
  RankPage& page;
};

// Loads the libraries, runs the core and ends the process. A failure is recorded, not printed.
[[noreturn]] void run_rank(const RankSetup& setup) noexcept;

}  // namespace dshost::host
