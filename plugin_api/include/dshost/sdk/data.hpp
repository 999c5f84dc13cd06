// The base of a data plugin. Needs no LibTorch.
#pragma once

#include <dshost/data.h>

#include <array>
#include <cstdint>
#include <dshost/sdk/plugin.hpp>
#include <span>
#include <string>
#include <vector>

namespace dshost {

enum class Split : uint8_t {
  kTrain = DSH_SPLIT_TRAIN,
  kVal = DSH_SPLIT_VAL,
  kTest = DSH_SPLIT_TEST,
  kPredict = DSH_SPLIT_PREDICT
};

// A part of a split: one source of a training mixture, or one of several validation or test sets.
struct NamedSource {
  std::string name;
  int64_t samples = 0;  // not needed if `sample_sources` is overridden
};

// The samples wanted, and the batch that they go into.
class BatchRequest {
 public:
  BatchRequest(Host host, const dsh_batch_request& table) : host_(host), table_(&table) {}

  [[nodiscard]] Split split() const { return static_cast<Split>(table_->split); }
  [[nodiscard]] int64_t epoch() const { return table_->epoch; }
  [[nodiscard]] std::span<const int64_t> keys() const { return {table_->keys, table_->count}; }
  [[nodiscard]] int64_t size() const { return static_cast<int64_t>(table_->count); }

  // The only randomness that prefetching, resuming and the number of ranks cannot change.
  [[nodiscard]] uint64_t seed_of(int64_t key) const {
    return dsh_mix(table_->seed, static_cast<uint64_t>(key));
  }

  // The same for keys()[row], but a sample that is drawn twice in one step gets two seeds.
  [[nodiscard]] uint64_t seed_at(int64_t row) const {
    const bool has_own = DSH_HAS(dsh_batch_request, table_, seeds);
    return has_own ? table_->seeds[row] : seed_of(table_->keys[row]);
  }

  // Adds a tensor for the caller to fill. `dtype` is a safetensors name, such as "F32".
  [[nodiscard]] void* allocate(const char* name, const char* dtype,
                               const std::vector<int64_t>& shape) const {
    void* data = nullptr;
    host_.check(table_->allocate(table_, name, dtype, shape.data(), shape.size(), &data));
    return data;
  }

  [[nodiscard]] const dsh_batch_request& table() const { return *table_; }

 private:
  Host host_;
  const dsh_batch_request* table_;
};

// dshost/data.h says when, and on which thread, each of these is called.
class Data : public Plugin {
 public:
  using Plugin::Plugin;

  // Downloads or unpacks. It runs on one rank of each node while the others wait.
  virtual void prepare() {}
  // The split's number of samples: 0 if there is no such split, DSH_STREAM if it is unknown.
  virtual int64_t open(Split split) = 0;
  // Each sample's length, if they differ.
  virtual const int32_t* lengths(Split /*split*/) { return nullptr; }

  // These four are asked once, after `open`, and the first two only for the training split.
  // How often each sample is drawn, relative to the others.
  virtual std::vector<double> sample_weights(Split /*split*/) { return {}; }
  // Each sample's class, for --data.balance-classes.
  virtual std::vector<int32_t> sample_classes(Split /*split*/) { return {}; }
  // The split's parts. Their keys follow each other, unless `sample_sources` says otherwise.
  virtual std::vector<NamedSource> named_sources(Split /*split*/) { return {}; }
  // Each sample's source, as an index into `named_sources`.
  virtual std::vector<int32_t> sample_sources(Split /*split*/) { return {}; }

  // What to call a sample in an error message, such as "train.csv, line 12".
  virtual std::string sample_name(Split /*split*/, int64_t /*key*/) { return {}; }

  // Fills the batch for the keys of the request.
  virtual void load(const BatchRequest& request) = 0;
  // Fills `keys` from `cursor` on, moves the cursor, and returns how many there were.
  virtual size_t scan(Split /*split*/, int64_t& /*cursor*/, std::span<int64_t> /*keys*/) {
    throw std::logic_error("a stream must override scan()");
  }

  const void* find_interface(std::string_view id) override {
    static constexpr dsh_data kTable{.size = DSH_DATA_SIZE,
                                     .prepare = forward<&Data::prepare>,
                                     .open = forward<&Data::describe>,
                                     .load = forward<&Data::load_batch>,
                                     .scan = forward<&Data::scan_keys>,
                                     .name_sample = forward<&Data::lend_sample_name>};
    return id == DSH_DATA ? &kTable : Plugin::find_interface(id);
  }

 private:
  // What a dsh_split points to.
  struct LentSplit {
    std::vector<double> weights;
    std::vector<int32_t> classes;
    std::vector<NamedSource> named;
    std::vector<const char*> names;
    std::vector<int64_t> sizes;
    std::vector<int32_t> sources;
  };

  void describe(int32_t split, dsh_split* info) {
    info->samples = open(static_cast<Split>(split));
    if (info->samples > 0) info->lengths = lengths(static_cast<Split>(split));
    if (info->samples != 0 && info->size >= DSH_SIZE_TO(dsh_split, sources)) {
      lend_split(static_cast<Split>(split), *info);
    }
  }

  void lend_split(Split split, dsh_split& info) {
    const auto one_a_sample = [&](const auto& values, const char* method) {
      if (!values.empty() && info.samples > 0 && std::ssize(values) != info.samples) {
        throw std::runtime_error(std::string(method) + "() gave " + std::to_string(values.size()) +
                                 " values for " + std::to_string(info.samples) + " samples");
      }
      return values.empty() ? nullptr : values.data();
    };
    LentSplit& lent = lent_splits_.at(static_cast<size_t>(split)) = {};
    if (split == Split::kTrain) {
      lent.weights = sample_weights(split);
      lent.classes = sample_classes(split);
    }
    lent.named = named_sources(split);
    lent.sources = sample_sources(split);
    for (const NamedSource& source : lent.named) {
      lent.names.push_back(source.name.c_str());
      lent.sizes.push_back(source.samples);
    }
    info.weights = one_a_sample(lent.weights, "sample_weights");
    info.classes = one_a_sample(lent.classes, "sample_classes");
    info.sources = one_a_sample(lent.sources, "sample_sources");
    info.source_count = lent.names.size();
    info.source_names = lent.names.data();
    if (info.sources == nullptr) info.source_sizes = lent.sizes.data();
  }

  void lend_sample_name(int32_t split, int64_t key, const char** name) {
    lent_sample_name_ = sample_name(static_cast<Split>(split), key);
    *name = lent_sample_name_.c_str();
  }

  void load_batch(const dsh_batch_request* request) { load(BatchRequest(host(), *request)); }

  void scan_keys(int32_t split, int64_t* cursor, int64_t* keys, uint64_t* count) {
    *count = scan(static_cast<Split>(split), *cursor, {keys, *count});
  }

  std::array<LentSplit, 4> lent_splits_;
  std::string lent_sample_name_;
};

}  // namespace dshost
