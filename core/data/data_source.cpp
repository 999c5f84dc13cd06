#include "core/data/data_source.hpp"

#include <cmath>
#include <dshost/sdk/tensor.hpp>
#include <nlohmann/json.hpp>

#include "core/data/batch_filler.hpp"
#include "core/data/named_sources.hpp"
#include "core/data/sample_names.hpp"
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

template <class T>
std::span<const T> per_sample(const T* values, const dsh_split& info) {
  if (values == nullptr || info.samples <= 0) return {};
  return {values, static_cast<size_t>(info.samples)};
}

template <class T>
std::string hash_of(std::span<const T> values) {
  Digest digest;
  digest.add(std::as_bytes(values));
  return digest.text();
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
  OpenSplit& opened = splits_[split] = {};
  dsh_split& info = opened.info;
  opened.files =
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

  if (info.samples == 0 || split == DSH_SPLIT_PREDICT) return info.samples;
  instance().on_its_behalf([&] { opened.sources = read_sources(info, data_name(split)); });
  opened.is_drawn = is_drawn(sampler_settings(split, /*has_lengths=*/false), sample_source(split));
  opened.traits = hash_traits(split);
  return info.samples;
}

DataDescription DataSource::describe(int32_t split) {
  constexpr int64_t kSamples = 32;
  const OpenSplit& opened = splits_.at(split);
  const int64_t samples = opened.info.samples;
  std::vector<int64_t> keys(samples == DSH_STREAM ? kSamples : std::min(samples, kSamples));
  DataDescription description{.samples = samples, .files = opened.files, .traits = opened.traits};
  Digest all;
  Digest integers;
  instance().on_its_behalf([&] {
    if (int64_t cursor = 0; samples == DSH_STREAM) {
      keys.resize(scan(split, cursor, keys));
    } else {
      for (int64_t i = 0; i < std::ssize(keys); ++i) keys[i] = i * (samples / std::ssize(keys));
    }
    const std::span<const double> weights = sample_source(split).weights;
    for (const int64_t key : keys) {
      // The weight 0 is how one leaves out a sample that cannot be loaded.
      if (!weights.empty() && weights[key] == 0) continue;
      Batch batch{.keys = {key}};
      load(split, std::nullopt, batch);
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

// Collective. What the run does not use may change freely.
std::map<std::string, std::string> DataSource::hash_traits(int32_t split) {
  const SampleSource source = sample_source(split);
  const DrawSettings draws = sampler_settings(split, /*has_lengths=*/false).draws;
  std::map<std::string, std::string> traits;
  if (!source.weights.empty()) traits["weights"] = hash_of(source.weights);
  if (!source.classes.empty() && draws.balance_classes) traits["classes"] = hash_of(source.classes);
  if (!source.sources.empty() && (split != DSH_SPLIT_TRAIN || draws.mixes())) {
    const dsh_split& info = splits_.at(split).info;
    traits["sources"] = describe_sources(source.sources);
    if (info.sources != nullptr)
      traits["sources"] += "; " + hash_of(per_sample(info.sources, info));
  }

  const std::vector<std::string> all = uses_.ranks.gather(json(traits).dump());
  const auto odd = std::ranges::find_if(all, [&](const auto& each) { return each != all.front(); });
  if (odd == all.end()) return traits;
  throw UsageError(c10::str("the weights, classes or sources of the ", data_name(split),
                            " differ between rank 0 and rank ", odd - all.begin(),
                            "; every rank must give the same"));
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
  chosen.draws = {.mix = config.mix,
                  .balance_sources = config.balance_sources,
                  .balance_classes = config.balance_classes,
                  .epoch_samples = config.epoch_samples};
  return chosen;
}

SampleSource DataSource::sample_source(int32_t split) {
  const OpenSplit& opened = splits_.at(split);
  const dsh_split& info = opened.info;
  const bool trains = split == DSH_SPLIT_TRAIN;
  return {.samples = info.samples,
          .lengths = per_sample(info.lengths, info),
          .scan = std::bind_front(&DataSource::scan, this, split),
          .weights = per_sample(trains ? info.weights : nullptr, info),
          .classes = per_sample(trains ? info.classes : nullptr, info),
          .sources = opened.sources,
          .describe = [this, split](int64_t key) {
            return "sample " + with_name(key, name_of(split, key));
          }};
}

std::unique_ptr<Sampler> DataSource::make_sampler(int32_t split, const NamedKeys* only) {
  const ActivityScope activity = uses_.events.during(Activity::kOpeningData);
  SampleSource source = sample_source(split);
  if (only != nullptr) source.only = only->keys;
  const SamplerSettings settings = sampler_settings(split, !source.lengths.empty());
  return dshost::make_sampler(settings, std::move(source),
                              [&](const std::string& text) { uses_.ranks.host().info(text); });
}

size_t DataSource::scan(int32_t split, int64_t& cursor, std::span<int64_t> keys) {
  const std::scoped_lock lock(one_at_a_time_);
  uint64_t count = keys.size();
  data_.call_unattributed(&dsh_data::scan, split, &cursor, keys.data(), &count);
  return std::min<size_t>(count, keys.size());
}

void DataSource::load(int32_t split, const std::optional<Place>& place, Batch& batch) {
  batch.name_of = [this, split](int64_t key) { return name_of(split, key); };
  try {
    fill(split, place, batch);
  } catch (const UsageError& error) {
    throw UsageError(blame(split, place, batch, error.what()));
  } catch (const std::runtime_error& error) {
    throw std::runtime_error(blame(split, place, batch, error.what()));
  }
}

void DataSource::fill(int32_t split, const std::optional<Place>& place, Batch& batch) {
  const int64_t epoch = place ? place->epoch : 0;
  uint64_t seed = derive_seed(seed_, SeedUse::kData, split, epoch);
  std::vector<uint64_t> seeds;
  if (place && splits_.at(split).is_drawn) {
    for (int64_t i = 0; i < std::ssize(batch.keys); ++i) {
      seeds.push_back(dsh_mix(dsh_mix(seed, batch.keys[i]), place->first_draw + i));
    }
    // A plugin that knows nothing of `seeds` can still tell draws in different steps apart.
    seed = dsh_mix(~seed, place->cursor);
  }

  BatchFiller filler{.batch = &batch, .pinned = !device().is_cpu()};
  const auto request =
      filler.request(uses_.ranks.host(), {.split = split,
                                          .epoch = epoch,
                                          .seed = seed,
                                          .seeds = seeds.empty() ? nullptr : seeds.data()});
  const std::scoped_lock lock(one_at_a_time_);
  data_.call_unattributed(&dsh_data::load, &request);
}

// Loads the samples of a failed batch singly, with the same seeds, until one fails.
std::string DataSource::blame(int32_t split, std::optional<Place> place, const Batch& batch,
                              const std::string& error) {
  const auto naming = [&](int64_t key, const std::string& cause) {
    return "cannot load sample " + with_name(key, name_of(split, key)) + " of the " +
           data_name(split) + ": " + cause;
  };
  if (batch.keys.size() == 1) return naming(batch.keys.front(), error);
  for (const int64_t key : batch.keys) {
    try {
      Batch alone{.keys = {key}};
      fill(split, place, alone);
    } catch (const std::runtime_error& own) {
      return naming(key, own.what());
    }
    if (place) ++place->first_draw;
  }
  return with_note(error, describe_batch(batch, split) + " Each of them loads on its own.");
}

// It serves the report of another error, which its own failure must not replace.
std::string DataSource::name_of(int32_t split, int64_t key) {
  if (data_->name_sample == nullptr) return "";
  const std::scoped_lock lock(one_at_a_time_);
  const char* name = nullptr;
  if (dsh_error* error = data_.ask(&dsh_data::name_sample, split, key, &name)) {
    instance().host.table().free_error(error);
    return "";
  }
  return name != nullptr ? name : "";
}

}  // namespace dshost
