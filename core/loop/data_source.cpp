#include "core/loop/data_source.hpp"

#include <ATen/ops/empty.h>

#include <cmath>
#include <dshost/sdk/tensor.hpp>
#include <nlohmann/json.hpp>

#include "core/loop/digest.hpp"
#include "core/loop/generators.hpp"
#include "core/loop/tensors.hpp"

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

SamplerSettings sampler_settings(const Context& context, int32_t split, bool has_lengths) {
  const Settings& settings = context.settings;
  SamplerSettings chosen{.rank = context.run().rank,
                         .world_size = context.run().world_size,
                         .seed = context.run().seed,
                         .batch_size = settings.get<int64_t>("batch-size"),
                         .grid = settings.get<int64_t>("data.grid"),
                         .rising = settings.get<std::string>("data.sort") == "rising"};
  if (split == DSH_SPLIT_TRAIN || has_lengths)
    chosen.frames = settings.find<int64_t>("data.frames");
  if (split == DSH_SPLIT_TRAIN) {
    chosen.shuffle = settings.get<bool>("data.shuffle");
    chosen.accumulate = settings.get<int64_t>("accumulate");
    chosen.global_batch_size = settings.find<int64_t>("global-batch-size");
    chosen.subset = settings.find<int64_t>("data.subset");
    chosen.drop_last = settings.get<bool>("data.drop-last");
  }
  return chosen;
}

}  // namespace

DataSource::DataSource(Context& context)
    : context_(&context),
      data_(require_interface<dsh_data>(data_owner(context.plugins), DSH_DATA)),
      files_(context),
      step_ranks_(context.run().world_size) {
  context.events.enter(Activity::kOpeningData);
  if (data_->prepare == nullptr) return;
  if (context.run().local_rank == 0) data_.call(&dsh_data::prepare);
  context.ranks().barrier();
}

int64_t DataSource::open(int32_t split) {
  context_->events.enter(Activity::kOpeningData);
  dsh_split& info = splits_[split] = {.size = DSH_SPLIT_SIZE};
  file_descriptions_[split] =
      files_.collect(split, instance(), [&] { data_.call(&dsh_data::open, split, &info); });
  if (info.samples < DSH_STREAM) {
    throw std::runtime_error(
        c10::str("'", instance().name, "' reports ", info.samples, " samples"));
  }

  if (int64_t cursor = 0, key = 0;
      info.samples == DSH_STREAM && scan(split, cursor, {&key, 1}) == 0) {
    info.samples = 0;
  }

  // Ranks that count differently would fall out of step, and hang or repeat samples.
  const std::vector<std::string> counts = context_->ranks().gather(std::to_string(info.samples));
  const auto odd = std::ranges::find_if(counts, [&](const auto& n) { return n != counts.front(); });
  if (odd != counts.end()) {
    throw std::runtime_error(c10::str("the ", split_name(split), " data has ", counts.front(),
                                      " samples on rank 0 but ", *odd, " on rank ",
                                      odd - counts.begin(), "; every rank must see all of it"));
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

  const std::vector<std::string> outlines = context_->ranks().gather(description.outline().dump());
  for (size_t rank = 1; rank < outlines.size(); ++rank) {
    if (outlines_agree(json::parse(outlines.front()), json::parse(outlines[rank]))) continue;
    throw UsageError(c10::str("the samples of the ", data_name(split),
                              " differ between rank 0 and ", "rank ", rank,
                              "; every rank must read the same data"));
  }
  return description;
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
  SamplerSettings settings = sampler_settings(*context_, split, !source.lengths.empty());
  if (split == DSH_SPLIT_TRAIN) settings.step_ranks = step_ranks_;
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
  BatchFiller filler{.batch = &batch, .pinned = !context_->device().is_cpu()};
  const RequestService request(
      filler, context_->host,
      {.size = DSH_BATCH_REQUEST_SIZE,
       .split = split,
       .epoch = epoch,
       .seed = derive_seed(context_->run().seed, SeedUse::kData, split, epoch),
       .count = batch.keys.size(),
       .keys = batch.keys.data(),
       .add = RequestService::serve<&BatchFiller::add>,
       .allocate = RequestService::serve<&BatchFiller::allocate>});
  const std::scoped_lock lock(one_at_a_time_);
  data_.call_unattributed(&dsh_data::load, &request);
}

}  // namespace dshost
