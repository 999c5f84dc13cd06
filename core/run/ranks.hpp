// This process's place among the ranks, and blocking exchanges of plain values with the others.
// Ordinary steps need none of those.
#pragma once

#include <c10/core/Device.h>

#include <dshost/sdk/host.hpp>
#include <span>
#include <string>
#include <vector>

#include "core/job/rank_status.hpp"

namespace dshost {

struct Job;

class Ranks {
 public:
  Ranks(const Job& job, const c10::Device& device);

  [[nodiscard]] int32_t rank() const { return rank_; }
  [[nodiscard]] int32_t size() const { return size_; }
  [[nodiscard]] bool leads() const { return rank_ == 0; }
  [[nodiscard]] bool leads_its_node() const { return local_rank_ == 0; }
  [[nodiscard]] c10::Device device() const { return *device_; }

  // For the core's own messages and errors.
  [[nodiscard]] const Host& host() const { return host_; }
  // For what every rank finds alike.
  void warn_once(const std::string& message) const {
    if (leads()) host_.warn(message);
  }

  void sum(std::span<double> values) const;
  [[nodiscard]] bool any(bool value) const;
  void barrier() const { (void)any(false); }

  // Every rank's bytes, in rank order.
  [[nodiscard]] std::vector<std::string> gather(const std::string& mine) const;
  // The first of the ranks' texts that is not empty, if there is one.
  [[nodiscard]] std::string first_reason(const std::string& mine) const;

 private:
  Host host_;
  RankStatus* status_;
  const c10::Device* device_;
  int32_t rank_;
  int32_t size_;
  int32_t local_rank_;
};

}  // namespace dshost
