// Values that go with a rank's slice of a weight, into one section of a checkpoint and back.
//
// Each element is saved once, so any strategy and number of ranks can read it. Where ranks diverge,
// the others' copies go to the ranks section, and count only if the same ranks diverge again.
#pragma once

#include <string>

#include "core/model/model_weights.hpp"
#include "core/store/checkpoint.hpp"
#include "core/store/checkpoint_store.hpp"

namespace dshost {

class SliceWriter {
 public:
  SliceWriter(const Ranks& ranks, const ModelWeights& weights, store::Snapshot& snapshot,
              std::string section);

  // Copies `values`, if this rank is to save them.
  void put(const std::string& name, const Weight& weight, const at::Tensor& values) const;
  // A number that all slices of one copy of the weight share.
  void put_count(const std::string& name, const Weight& weight, int64_t count) const;

 private:
  store::Snapshot* snapshot_;
  std::string section_;
  std::string own_prefix_;
  bool diverges_;
};

class SliceReader {
 public:
  SliceReader(const Ranks& ranks, const ModelWeights& weights, const store::Checkpoint& checkpoint,
              const std::string& section);

  [[nodiscard]] bool contains(const std::string& name) const;
  [[nodiscard]] at::ScalarType type_of(const std::string& name) const;
  // `target` has the shape of the weight's slice.
  void read(const std::string& name, const Weight& weight, const at::Tensor& target) const;
  [[nodiscard]] int64_t read_count(const std::string& name) const;

 private:
  store::TensorSet common_;
  store::TensorSet own_;
  std::string own_prefix_;
};

}  // namespace dshost
