// This rank's device, and the accelerator plugin behind it.
#pragma once

#include <c10/core/Device.h>
#include <dshost/accelerator.h>

#include <optional>
#include <set>
#include <string>

#include "core/run/plugins.hpp"
#include "core/run/ranks.hpp"

namespace dshost {

class Device {
 public:
  void open(const Instance& accelerator);

  // The CPU until it is opened.
  [[nodiscard]] const c10::Device& get() const { return device_; }
  [[nodiscard]] const std::string& kernels() const { return kernels_; }
  [[nodiscard]] const Interface<dsh_accelerator>& accelerator() const { return *accelerator_; }
  [[nodiscard]] std::optional<Interface<dsh_graphs>> graphs() const {
    return find_interface<dsh_graphs>(accelerator_->instance(), DSH_GRAPHS);
  }

  // Collective. What has made any rank's results differ from one run to the next, since it started.
  [[nodiscard]] std::set<std::string> sources_of_inexactness(const Ranks& ranks) const;

 private:
  std::optional<Interface<dsh_accelerator>> accelerator_;
  c10::Device device_{c10::kCPU};
  std::string kernels_;
};

}  // namespace dshost
