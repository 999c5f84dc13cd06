// `dshost ckpt diff`.
#pragma once

#include <string>
#include <vector>

#include "core/store/checkpoint.hpp"

namespace dshost::host {

struct Difference {
  std::string kind;  // "progress", "setting", "file" or "tensor"
  std::string name;  // a tensor's begins with its section, as in "model/fc1.weight"
  std::string change;

  [[nodiscard]] bool is_weight() const { return kind == "tensor" && name.starts_with("model/"); }
  [[nodiscard]] std::string text() const { return kind + " " + name + ": " + change; }
};

// The run's id and directory, the reasons for saving and the metrics, which hold timings, are not
// compared.
std::vector<Difference> find_differences(const store::Checkpoint& first,
                                         const store::Checkpoint& second);

}  // namespace dshost::host
