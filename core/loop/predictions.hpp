// Collects the outputs of `predict` on rank 0, and writes them in the order of the data.
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "core/model/model_call.hpp"

namespace dshost {

class Predictions {
 public:
  // Samples of a stream keep the order in which they come; others are put in order of key.
  Predictions(const Ranks& ranks, bool is_stream) : ranks_(&ranks), is_stream_(is_stream) {}

  // Collective, once a batch. A filler has no outputs.
  void add(const Batch& batch, const Outputs& outputs);

  void write(const std::filesystem::path& directory) const;

 private:
  struct Sample {
    std::map<std::string, at::Tensor> tensors;
    std::map<std::string, std::string> texts;
  };

  void add_encoded(const std::string& encoded);
  void write_tensors(const std::filesystem::path& path) const;
  void write_texts(const std::filesystem::path& path) const;

  const Ranks* ranks_;
  bool is_stream_;
  std::map<int64_t, Sample> samples_;
};

}  // namespace dshost
