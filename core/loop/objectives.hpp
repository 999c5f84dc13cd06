// The losses and optimizers that a model's manifest declares.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace dshost {

struct Job;

struct Objectives {
  struct Optimizer {
    std::string name;  // empty for a model's only one
    int32_t pass;

    // Where its settings are: scope("optim") is "optim" or "optim.NAME".
    [[nodiscard]] std::string scope(const std::string& stem) const {
      return name.empty() ? stem : stem + "." + name;
    }
  };

  explicit Objectives(const Job& job);

  std::vector<Optimizer> optimizers;
  std::vector<std::string> losses;  // a step makes one pass over its batches for each
};

}  // namespace dshost
