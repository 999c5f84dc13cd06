// One compiled graph, loaded.
#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <vector>

#include "description.hpp"

namespace torch::inductor {
class AOTIModelContainerRunner;
}

namespace exported {

using Tensors = std::vector<at::Tensor>;

class Graph {
 public:
  // This runs the package's code.
  Graph(const dshost::Package& package, const GraphSpec& spec, at::Device device);

  [[nodiscard]] const GraphSpec& spec() const { return *spec_; }
  [[nodiscard]] Tensors run(Tensors inputs) const;

 private:
  const GraphSpec* spec_;
  std::shared_ptr<torch::inductor::AOTIModelContainerRunner> runner_;
};

}  // namespace exported
