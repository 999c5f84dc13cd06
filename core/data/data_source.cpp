#include "core/data/data_source.hpp"

#include <ATen/ops/empty.h>

#include <cmath>
#include <dshost/sdk/tensor.hpp>
#include <nlohmann/json.hpp>

#include "core/run/generators.hpp"
#include "core/run/tensors.hpp"
#include "core/store/digest.hpp"

namespace dshost {
namespace {

using nlohmann::json;

const Instance& data_owner(const Plugins& plugins) {
  const Instance* plugin = plugins.find_kind("data");
  return plugin != nullptr ? *plugin : plugins.of_kind("model");
}

// pin_memory keeps the strides, and so cannot copy a tensor that `expand` made.
at::Tensor pin(const at::Tensor& tensor) {
  return (tensor.is_non_overlapping_and_dense() ? tensor : tensor.contiguous()).pin_memory();
}

struct BatchFiller {
  Batch* batch;
  bool pinned;

  void add(const char* name, dsh_tensor* handle) const {
    const at::Tensor tensor = borrow(handle);
    if (!tensor.defined())
      throw std::invalid_argument(c10::str("the tensor '", name, "' is undefined"));
    batch->names.emplace_back(name);
    batch->tensors.push_back(pinned && tensor.is_cpu() ? pin(tensor) : tensor);
  }

  void allocate(const char* name, const char* dtype, const int64_t* shape, uint64_t dimensions,
                void** data) const {
    const auto options = at::TensorOptions(dtype_named(dtype)).pinned_memory(pinned);
    batch->names.emplace_back(name);
    *data = batch->tensors.emplace_back(at::empty({shape, dimensions}, options)).data_ptr();
  }
};

void add_to_sums(const at::Tensor& tensor, DataDescription& description) {
  const at::Tensor values = snapshot_of(tensor.to(at::kDouble));
  uint64_t position = 0;
  for (const double value : std::span(values.const_data_ptr<double>(), values.numel())) {
    const double weight = (dsh_mix(0, position++) & 1U) != 0 ? 1 : -1;
    if (!std::isfinite(value)) continue;
    description.sum += weight * value;
    description.magnitude += std::abs(value);
  }
}

}  // namespace

DataSource::DataSource(const Uses& uses, const Plugins& plugins, uint64_t seed)
    : uses_(uses),
      seed_(seed),
      data_(require_interface<dsh_data>(data_owner(plugins), DSH_DATA)),
      step_ranks_(uses.ranks.size()) {
  uses.events.enter(Activity::kOpeningData);
  if (data_->prepare == nullptr) return;
  if (uses.ranks.leads_its_node()) data_.call(&dsh_data::prepare);
  uses.ranks.barrier();
}

int64_t DataSource::open(int32_t split) {
  uses_.events.enter(Activity::kOpeningData);
  dsh_split& info = splits_[split] = {.size = DSH_SPLIT_SIZE};
  file_descriptions_[split] =
      uses_.files.collect(split, instance(), [&] { data_.call(&dsh_data::open, split, &info); });
  if (info.samples < DSH_STREAM) {
    throw std::runtime_error(
        c10::str("'", instance().name, "' reports ", info.samples, " samples"));
  }

  if (int64_t cursor = 0, key = 0;
      info.samples == DSH_STREAM && scan(split, cursor, {&key, 1}) == 0) {
    info.samples = 0;
  }

  // Ranks that count differently would fall out of step, and hang or repeat samples.
  const std::vector<std::string> counts = uses_.ranks.gather(std::to_string(info.samples));
  const auto odd = std::ranges::find_if(counts, [&](const auto& n) { return n != counts.front(); });
  if (odd != counts.end()) {
    throw std::runtime_error(
        c10::str("the ", split_name(split), " data has ", counts.front(), " samples on rank 0 but ",
                 *odd, " on rank ", odd - counts.begin(),
                 "; every rank must see the whole data set, since dshost splits it between them"));
  }
  return info.samples;
}

DataDescription DataSource::describe(int32_t split) {
  constexpr int64_t kSamples = 32;
  const int64_t samples = splits_.at(split).samples;
  std::vector<int64_t> keys(samples == DSH_STREAM ? kSamples : std::min(samples, kSamples));
  DataDescription description{.samples = samples, .files = file_descriptions_.at(split)};
  Digest all;
  Digest integers;
  instance().on_its_behalf([&] {
    if (int64_t cursor = 0; samples == DSH_STREAM) {
      keys.resize(scan(split, cursor, keys));
    } else {
      for (int64_t i = 0; i < std::ssize(keys); ++i) keys[i] = i * (samples / std::ssize(keys));
    }
    for (const int64_t key : keys) {
      Batch batch{.keys = {key}};
      load(split, 0, batch);
      for (const at::Tensor& tensor : batch.tensors) {
        const store::Bytes bytes = shared_bytes_of(tensor);
        all.add(bytes.view);
        if (tensor.is_floating_point()) {
          add_to_sums(tensor, description);
        } else {
          integers.add(bytes.view);
        }
      }
    }
  });
  description.sample_hash = all.text();
  description.integer_hash = integers.text();

  const std::vector<std::string> outlines = uses_.ranks.gather(description.outline().dump());
  for (size_t rank = 1; rank < outlines.size(); ++rank) {
    if (outlines_agree(json::parse(outlines.front()), json::parse(outlines[rank]))) continue;
    throw UsageError(c10::str("the samples of the ", data_name(split),
                              " differ between rank 0 and ", "rank ", rank,
                              "; every rank must read the same data"));
  }
  return description;
}

SamplerSettings DataSource::sampler_settings(int32_t split, bool has_lengths) const {
  const DataConfig& config = uses_.config;
  SamplerSettings chosen{.rank = uses_.ranks.rank(),
                         .world_size = uses_.ranks.size(),
                         .seed = seed_,
                         .batch_size = config.batch_size,
                         .grid = config.grid,
                         .rising = config.rising,
                         .is_invariant = config.is_invariant};
  if (split == DSH_SPLIT_TRAIN || has_lengths) chosen.frames = config.frames;
  if (split != DSH_SPLIT_TRAIN) return chosen;
  chosen.shuffle = config.shuffle;
  chosen.accumulate = config.accumulate;
  chosen.step_ranks = step_ranks_;
  chosen.global_batch_size = config.global_batch_size;
  chosen.subset = config.subset;
  chosen.drop_last = config.drop_last;
  return chosen;
}

std::unique_ptr<Sampler> DataSource::make_sampler(int32_t split) {
  const dsh_split& info = splits_.at(split);
  SampleSource source{.samples = info.samples};
  if (info.lengths != nullptr && info.samples > 0) {
    source.lengths = {info.lengths, static_cast<size_t>(info.samples)};
  }
  source.scan = [this, split](int64_t& cursor, std::span<int64_t> keys) {
    return scan(split, cursor, keys);
  };
  const SamplerSettings settings = sampler_settings(split, !source.lengths.empty());
  return dshost::make_sampler(settings, std::move(source));
}

size_t DataSource::scan(int32_t split, int64_t& cursor, std::span<int64_t> keys) {
  const std::scoped_lock lock(one_at_a_time_);
  uint64_t count = keys.size();
  data_.call_unattributed(&dsh_data::scan, split, &cursor, keys.data(), &count);
  return std::min<size_t>(count, keys.size());
}

void DataSource::load(int32_t split, int64_t epoch, Batch& batch) {
  using RequestService = Service<dsh_batch_request, BatchFiller>;
  BatchFiller filler{.batch = &batch, .pinned = !device().is_cpu()};
  const RequestService request(filler, uses_.ranks.host(),
                               {.size = DSH_BATCH_REQUEST_SIZE,
                                .split = split,
                                .epoch = epoch,
                                .seed = derive_seed(seed_, SeedUse::kData, split, epoch),
                                .count = batch.keys.size(),
                                .keys = batch.keys.data(),
                                .add = RequestService::serve<&BatchFiller::add>,
                                .allocate = RequestService::serve<&BatchFiller::allocate>});
  const std::scoped_lock lock(one_at_a_time_);
  data_.call_unattributed(&dsh_data::load, &request);
}

}  // namespace dshost
