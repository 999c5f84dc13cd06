// Collects the outputs of an evaluation on rank 0, in the order of the data.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "core/model/model_call.hpp"

namespace dshost {

// Throws if the model gave none.
void require_some(const Outputs& outputs);

// Each list has an entry for each sample.
struct PredictionTable {
  std::vector<int64_t> places;  // in the data, from 0
  std::map<std::string, std::vector<at::Tensor>> tensors;
  std::map<std::string, std::vector<std::string>> texts;
};

class Predictions {
 public:
  // Samples of a stream keep the order in which they come; others are put in order of key.
  Predictions(const Ranks& ranks, bool is_stream) : ranks_(&ranks), is_stream_(is_stream) {}

  // Collective, once a batch. A filler has no outputs.
  void add(const Batch& batch, const Outputs& outputs);

  // On rank 0.
  PredictionTable take_table();

 private:
  struct Sample {
    std::map<std::string, at::Tensor> tensors;
    std::map<std::string, std::string> texts;
  };

  void add_encoded(const std::string& encoded);

  const Ranks* ranks_;
  bool is_stream_;
  std::map<int64_t, Sample> samples_;
};

}  // namespace dshost
