// Samples as the model gets them.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Event.h>

#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace dshost {

struct Batch {
  std::vector<int64_t> keys;
  bool filler = false;
  std::vector<std::string> names;
  std::vector<at::Tensor> tensors;
  const char* source = nullptr;  // the named validation or test set that it is of
  std::function<std::string(int64_t key)> name_of;  // the data's own name for a sample, if any
};

// This rank's part of one step.
struct StepBatches {
  std::vector<Batch> batches;
  int64_t samples = 0;  // on all ranks
  int64_t next_cursor = 0;
  bool ends_epoch = false;
  std::optional<c10::Event> copied;  // to the device
};

}  // namespace dshost
