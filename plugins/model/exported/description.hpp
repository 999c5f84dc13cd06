// What a .pt2 file says of its weights and graphs. dshost/export/package.py writes it.
#pragma once

#include <cstdint>
#include <dshost/sdk/package.hpp>
#include <map>
#include <span>
#include <string>
#include <variant>
#include <vector>

namespace exported {

using Names = std::vector<std::string>;

struct WeightSpec {
  Names names;
  std::string entry;
  std::string dtype;  // as PyTorch names it: "float32"
  std::vector<int64_t> shape;
  bool buffer = false;
  bool trained = false;
  bool decays = true;
  double rate_scale = 1;
  std::string optimizer;  // empty if there is only one
};

struct InputSpec {
  std::string name;
  std::string dtype;
  std::vector<std::variant<int64_t, std::string>> shape;  // a size, or the name of one that varies
};

using Shapes = std::vector<std::span<const int64_t>>;

// It maps (weights..., inputs..., seed, clock) to (numbers, predictions..., gradients...).
// `numbers` holds a sum and a weight for the loss, then for each metric.
struct GraphSpec {
  Names splits;
  std::string precision;
  Names entries;  // the library first
  std::vector<InputSpec> inputs;
  std::map<std::string, std::pair<int64_t, int64_t>> ranges;  // of the sizes that vary
  Names metrics;
  Names predictions;
  std::vector<size_t> gradients;  // positions among the weights

  // Why it cannot take inputs of these shapes, or nothing. Compiled code checks none of this.
  [[nodiscard]] std::string misfit(const Shapes& shapes) const;
};

struct Description {
  explicit Description(const dshost::Package& package);

  std::string id;
  std::string device;
  std::string gpu;  // the compute capability, such as "9.0"
  double weight_per_sample = 1;
  std::vector<WeightSpec> weights;
  std::vector<GraphSpec> graphs;
};

}  // namespace exported
