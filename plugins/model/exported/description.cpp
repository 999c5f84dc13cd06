#include "description.hpp"

namespace exported {
namespace {

using nlohmann::json;

constexpr const char* kBatch = "batch";

WeightSpec read_weight(const json& weight) {
  return {.names = weight.at("names"),
          .entry = weight.at("entry"),
          .dtype = weight.at("dtype"),
          .shape = weight.at("shape"),
          .buffer = weight.at("buffer"),
          .trained = weight.at("trained"),
          .decays = weight.at("decays"),
          .rate_scale = weight.at("rate-scale"),
          .optimizer = weight.at("optimizer")};
}

InputSpec read_input(const json& input) {
  InputSpec spec{.name = input.at("name"), .dtype = input.at("dtype")};
  for (const json& size : input.at("shape")) {
    if (size.is_string()) {
      spec.shape.emplace_back(size.get<std::string>());
    } else {
      spec.shape.emplace_back(size.get<int64_t>());
    }
  }
  return spec;
}

GraphSpec read_graph(const json& graph) {
  GraphSpec spec{.splits = graph.at("splits"),
                 .precision = graph.at("precision"),
                 .entries = graph.at("entries"),
                 .ranges = graph.at("ranges"),
                 .metrics = graph.at("metrics"),
                 .predictions = graph.at("predictions"),
                 .gradients = graph.at("gradients")};
  for (const json& input : graph.at("inputs")) spec.inputs.push_back(read_input(input));
  return spec;
}

std::string wrong_shape(const InputSpec& input, std::span<const int64_t> shape) {
  std::string has;
  for (const int64_t size : shape) has += (has.empty() ? "" : ", ") + std::to_string(size);
  std::string needs;
  for (const auto& size : input.shape) {
    const auto* name = std::get_if<std::string>(&size);
    needs += needs.empty() ? "" : ", ";
    needs += name != nullptr ? *name : std::to_string(std::get<int64_t>(size));
  }
  return "the batch's '" + input.name + "' has the shape [" + has +
         "], but the model was exported for [" + needs + "]";
}

std::string out_of_range(const std::string& name, int64_t size, std::pair<int64_t, int64_t> range) {
  const bool is_small = size < range.first;
  const std::string limit = is_small ? "at least " + std::to_string(range.first)
                                     : "at most " + std::to_string(range.second);
  if (name != kBatch) {
    return "the " + name + " is " + std::to_string(size) + ", but the model needs " + limit +
           "; pad or cut the data";
  }
  return "a batch has a size of " + std::to_string(size) + ", but the model needs " + limit +
         "; change --batch-size" + (is_small ? ", or pass --data.drop-last" : "");
}

}  // namespace

std::string GraphSpec::misfit(const Shapes& shapes) const {
  std::map<std::string_view, int64_t> seen;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const InputSpec& input = inputs[i];
    if (shapes[i].size() != input.shape.size()) return wrong_shape(input, shapes[i]);
    for (size_t axis = 0; axis < input.shape.size(); ++axis) {
      const int64_t size = shapes[i][axis];
      const auto* name = std::get_if<std::string>(&input.shape[axis]);
      const int64_t expected = name != nullptr ? seen.try_emplace(*name, size).first->second
                                               : std::get<int64_t>(input.shape[axis]);
      if (size != expected) return wrong_shape(input, shapes[i]);
    }
  }
  for (const auto& [name, range] : ranges) {
    const int64_t size = seen.at(name);
    if (size < range.first || size > range.second) return out_of_range(name, size, range);
  }
  return "";
}

Description::Description(const dshost::Package& package) {
  const json described = package.description();
  try {
    id = described.at("id");
    device = described.at("device");
    gpu = described.at("gpu");
    weight_per_sample = described.at("weight-per-sample");
    for (const json& weight : described.at("weights")) weights.push_back(read_weight(weight));
    for (const json& graph : described.at("graphs")) graphs.push_back(read_graph(graph));
  } catch (const json::exception& error) {
    package.refuse_damaged(error.what());
  }
}

}  // namespace exported
