// The samples of each split, and their padded batches. Needs no LibTorch.
#pragma once

#include <dshost/sdk/data.hpp>
#include <optional>
#include <span>

#include "corpus.hpp"

namespace gpt {

inline constexpr int64_t kIgnored = -100;  // the target of padding

// Validation and test share the held-out samples: --model.val-data, or the end of --model.data.
class Samples {
 public:
  Samples(dshost::Host host, Format format, int64_t window, int64_t vocabulary)
      : host_(host), format_(format), window_(window), vocabulary_(vocabulary) {}

  int64_t open(dshost::Split split);
  [[nodiscard]] std::span<const int32_t> lengths(dshost::Split split) const;
  // Of a training sample, or the window if the training data is not open.
  [[nodiscard]] double mean_length() const;

  // Adds "inputs" and "targets", as wide as the batch's longest sample.
  void load(const dshost::BatchRequest& request) const;

 private:
  // Consecutive samples of a corpus.
  struct Part {
    const Corpus* corpus = nullptr;
    int64_t first = 0;
    int64_t count = 0;
  };

  [[nodiscard]] const Part& part_of(dshost::Split split) const;
  [[nodiscard]] Corpus read(const std::string& path) const;
  const Corpus& corpus();
  Part training_part();
  Part held_out_part();

  dshost::Host host_;
  Format format_;
  int64_t window_;
  int64_t vocabulary_;
  std::optional<Corpus> corpus_;
  std::optional<Corpus> val_corpus_;
  Part training_;
  Part held_out_;
};

}  // namespace gpt
