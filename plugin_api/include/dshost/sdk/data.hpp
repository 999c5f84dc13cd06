// The base of a data plugin. Needs no LibTorch.
#pragma once

#include <dshost/data.h>

#include <cstdint>
#include <dshost/sdk/plugin.hpp>
#include <span>
#include <vector>

namespace dshost {

enum class Split : uint8_t {
  kTrain = DSH_SPLIT_TRAIN,
  kVal = DSH_SPLIT_VAL,
  kTest = DSH_SPLIT_TEST,
  kPredict = DSH_SPLIT_PREDICT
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

  virtual void prepare() {}
  // The split's number of samples: 0 if there is no such split, DSH_STREAM if it is unknown.
  virtual int64_t open(Split split) = 0;
  // Each sample's length, if they differ.
  virtual const int32_t* lengths(Split /*split*/) { return nullptr; }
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
                                     .scan = forward<&Data::scan_keys>};
    return id == DSH_DATA ? &kTable : Plugin::find_interface(id);
  }

 private:
  void describe(int32_t split, dsh_split* info) {
    info->samples = open(static_cast<Split>(split));
    if (info->samples > 0) info->lengths = lengths(static_cast<Split>(split));
  }

  void load_batch(const dsh_batch_request* request) { load(BatchRequest(host(), *request)); }

  void scan_keys(int32_t split, int64_t* cursor, int64_t* keys, uint64_t* count) {
    *count = scan(static_cast<Split>(split), *cursor, {keys, *count});
  }
};

}  // namespace dshost
