// This rank's batches of one split, step by step, on the device.
#pragma once

#include <c10/core/Stream.h>

#include <memory>
#include <optional>
#include <vector>

#include "core/data/data_source.hpp"
#include "core/data/prefetcher.hpp"

namespace dshost {

class Loader {
 public:
  // Fillers come without tensors unless `load_fillers`. It reads the whole split, or `only` one of
  // its named sets.
  Loader(DataSource& data, int32_t split, bool load_fillers, const NamedKeys* only = nullptr);

  // The name of that set, or null.
  [[nodiscard]] const char* source() const { return source_; }

  // Nothing for a stream.
  std::optional<int64_t> steps_left(int64_t epoch, int64_t cursor);

  StepBatches load(int64_t epoch, int64_t cursor);

 private:
  StepBatches read(int64_t epoch, int64_t cursor);
  StepBatches read_ahead(int64_t epoch, int64_t cursor);
  void start_copies(StepBatches& step) const;
  void await_copies(const StepBatches& step) const;

  DataSource* data_;
  int32_t split_;
  const char* source_;
  bool load_fillers_;
  at::Device device_;
  std::optional<c10::Stream> copy_stream_;  // none on the CPU
  size_t depth_;
  std::unique_ptr<Sampler> sampler_;
  std::pair<int64_t, int64_t> expected_;  // the epoch and cursor of the prefetcher's next item
  std::optional<Prefetcher<StepBatches>> prefetcher_;
};

}  // namespace dshost
