// The plugin that holds the samples, and batches read from it.
#pragma once

#include <ATen/core/Tensor.h>
#include <dshost/data.h>

#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "core/loop/data_description.hpp"
#include "core/loop/data_files.hpp"
#include "core/sampler/sampler.hpp"

namespace dshost {

struct Batch {
  std::vector<int64_t> keys;
  bool filler = false;
  std::vector<std::string> names;
  std::vector<at::Tensor> tensors;
};

class DataSource {
 public:
  // Collective. Lets one rank of each node prepare the data.
  explicit DataSource(Context& context);

  [[nodiscard]] const Instance& instance() const { return data_.instance(); }

  // Collective. Returns the split's number of samples, or DSH_STREAM.
  int64_t open(int32_t split);

  // Collective. Refuses ranks that read different data.
  [[nodiscard]] DataDescription describe(int32_t split);
  [[nodiscard]] DataFiles& files() { return files_; }

  // A training step takes as many samples as this many ranks would take.
  void size_steps_for(int32_t ranks) { step_ranks_ = ranks; }
  [[nodiscard]] std::unique_ptr<Sampler> make_sampler(int32_t split);

  // On any thread. The tensors are on the CPU, and pinned if they are bound for a device.
  void load(int32_t split, int64_t epoch, Batch& batch);

 private:
  size_t scan(int32_t split, int64_t& cursor, std::span<int64_t> keys);

  Context* context_;
  Interface<dsh_data> data_;
  DataFiles files_;
  std::map<int32_t, dsh_split> splits_;
  std::map<int32_t, std::string> file_descriptions_;
  int32_t step_ranks_;
  std::mutex one_at_a_time_;
};

}  // namespace dshost
