#include "core/run/device.hpp"

#include <nlohmann/json.hpp>

namespace dshost {

void Device::open(const Instance& accelerator) {
  accelerator_ = require_interface<dsh_accelerator>(accelerator, DSH_ACCELERATOR);
  device_ = c10::Device(accelerator_->ask(&dsh_accelerator::device));
  kernels_ = accelerator_->ask(&dsh_accelerator::kernels);
}

std::set<std::string> Device::sources_of_inexactness(const Ranks& ranks) const {
  std::vector<std::string> own;
  while (accelerator()->source_of_inexactness != nullptr) {
    const char* name = accelerator().ask(&dsh_accelerator::source_of_inexactness, own.size());
    if (name == nullptr) break;
    own.emplace_back(name);
  }
  std::set<std::string> all;
  for (const std::string& names : ranks.gather(nlohmann::json(own).dump())) {
    all.merge(nlohmann::json::parse(names).get<std::set<std::string>>());
  }
  return all;
}

}  // namespace dshost
