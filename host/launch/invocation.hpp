// logs/invocation.json: where and how the run was last started, and what stopped it. Only
// `dshost status` and its kin read it, so a failure to write it is ignored.
#pragma once

#include <chrono>
#include <nlohmann/json.hpp>

#include "host/launch/run_directory.hpp"
#include "host/watch/postmortem.hpp"

namespace dshost::host {

class Invocation {
 public:
  // `script` is what a dshost.Trainer says of the program that it is part of.
  Invocation(const Request& request, const Plan& plan, const RunDirectory& directory,
             nlohmann::json script = {});

  // Call these once rank 0 has accepted the directory. A start that is refused leaves no record.
  void record_beginning() const;
  void record_end(const RankEnd& leader, int signal);

 private:
  [[nodiscard]] std::string explain_stop(const RankEnd& leader, int signal) const;
  void write() const;

  const Plan& plan_;
  const RunDirectory& directory_;
  nlohmann::json record_;
  std::chrono::steady_clock::time_point started_ = std::chrono::steady_clock::now();
};

}  // namespace dshost::host
