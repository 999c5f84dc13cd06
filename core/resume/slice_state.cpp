#include "core/resume/slice_state.hpp"

#include "core/resume/sections.hpp"
#include "core/run/tensors.hpp"

namespace dshost {
namespace {

// No plugin's scope can begin with a dot.
std::string own_prefix(const Ranks& ranks, const std::string& section) {
  return rank_key(ranks.rank(), "." + section + "/");
}

}  // namespace

SliceWriter::SliceWriter(const Ranks& ranks, const ModelWeights& weights, store::Snapshot& snapshot,
                         std::string section)
    : snapshot_(&snapshot),
      section_(std::move(section)),
      own_prefix_(own_prefix(ranks, section_)),
      diverges_(weights.diverges()) {}

void SliceWriter::put(const std::string& name, const Weight& weight,
                      const at::Tensor& values) const {
  if (weight.slice->saved_here != 0) {
    snapshot_->sections[section_].push_back(
        piece_of(name, snapshot_of(values), weight.shape, weight.slice->offset));
  } else if (diverges_) {
    snapshot_->sections[kRanksSection].push_back(piece_of(own_prefix_ + name, snapshot_of(values)));
  }
}

void SliceWriter::put_count(const std::string& name, const Weight& weight, int64_t count) const {
  if (weight.slice->saved_here != 0 && weight.slice->offset == 0) {
    snapshot_->sections[section_].push_back(piece_of(name, scalar_of(count)));
  } else if (diverges_) {
    snapshot_->sections[kRanksSection].push_back(piece_of(own_prefix_ + name, scalar_of(count)));
  }
}

SliceReader::SliceReader(const Ranks& ranks, const ModelWeights& weights,
                         const store::Checkpoint& checkpoint, const std::string& section)
    : common_(checkpoint.section(section)), own_prefix_(own_prefix(ranks, section)) {
  if (weights.diverges() && checkpoint.info().world_size == ranks.size()) {
    own_ = checkpoint.section(kRanksSection);
  }
}

bool SliceReader::contains(const std::string& name) const {
  return common_.tensors().contains(name);
}

at::ScalarType SliceReader::type_of(const std::string& name) const {
  return dtype_named(common_.tensors().at(name).dtype);
}

void SliceReader::read(const std::string& name, const Weight& weight,
                       const at::Tensor& target) const {
  if (const auto& shape = common_.tensors().at(name).shape; shape != weight.shape) {
    throw std::runtime_error(c10::str("the checkpoint's '", name, "' has the shape ",
                                      at::IntArrayRef(shape), ", not that of '", weight.name(),
                                      "'"));
  }
  const auto own = own_.tensors().find(own_prefix_ + name);
  if (own != own_.tensors().end() && own->second.shape == target.sizes()) {
    read_into(own_, own->first, 0, target);
  } else {
    read_into(common_, name, weight.slice->offset, target);
  }
}

int64_t SliceReader::read_count(const std::string& name) const {
  const at::Tensor own = read_tensor(own_, own_prefix_ + name);
  return (own.defined() ? own : read_tensor(common_, name)).item<int64_t>();
}

}  // namespace dshost
