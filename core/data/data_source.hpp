// The plugin that holds the samples, and batches read from it.
#pragma once

#include <dshost/data.h>

#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "core/data/batch.hpp"
#include "core/data/data_description.hpp"
#include "core/data/data_files.hpp"
#include "core/run/config.hpp"
#include "core/run/events.hpp"
#include "core/sampler/sampler.hpp"

namespace dshost {

class DataSource {
 public:
  struct Uses {
    const DataConfig& config;
    const Ranks& ranks;
    Events& events;
    DataFiles& files;
  };

  // Collective. Lets one rank of each node prepare the data.
  DataSource(const Uses& uses, const Plugins& plugins, uint64_t seed);

  [[nodiscard]] const Instance& instance() const { return data_.instance(); }

  [[nodiscard]] c10::Device device() const { return uses_.ranks.device(); }
  // On the CPU, a loading thread would only take a core from the model, so there is none by
  // default.
  [[nodiscard]] size_t steps_to_load_ahead() const {
    return uses_.config.prefetch.value_or(device().is_cpu() ? 0 : 2);
  }

  // Collective. Returns the split's number of samples, or DSH_STREAM.
  int64_t open(int32_t split);
  [[nodiscard]] int64_t samples(int32_t split) const { return splits_.at(split).info.samples; }
  // The sources of a training mixture, or the named validation or test sets.
  [[nodiscard]] const std::vector<NamedKeys>& sources(int32_t split) const {
    return splits_.at(split).sources;
  }

  // Collective. Refuses ranks that read different data.
  [[nodiscard]] DataDescription describe(int32_t split);

  // A training step takes as many samples as this many ranks would take.
  void size_steps_for(int32_t ranks) { step_ranks_ = ranks; }
  // For the whole split, or `only` for one of its sources.
  [[nodiscard]] std::unique_ptr<Sampler> make_sampler(int32_t split, const NamedKeys* only);

  // Where in the run a batch comes, which decides its samples' seeds.
  struct Place {
    int64_t epoch = 0;
    int64_t cursor = 0;      // at the start of its step
    int64_t first_draw = 0;  // see MicroBatch
  };

  // On any thread. The tensors are on the CPU, and pinned if they are bound for a device. An error
  // names the sample that caused it. Without a place, the seeds are those of a plain first epoch.
  void load(int32_t split, const std::optional<Place>& place, Batch& batch);

 private:
  struct OpenSplit {
    dsh_split info{.size = DSH_SPLIT_SIZE};
    std::string files;
    std::vector<NamedKeys> sources;
    std::map<std::string, std::string> traits;  // see DataDescription
    bool is_drawn = false;
  };

  [[nodiscard]] SampleSource sample_source(int32_t split);
  [[nodiscard]] std::map<std::string, std::string> hash_traits(int32_t split);
  void fill(int32_t split, const std::optional<Place>& place, Batch& batch);
  [[nodiscard]] std::string blame(int32_t split, std::optional<Place> place, const Batch& batch,
                                  const std::string& error);
  [[nodiscard]] std::string name_of(int32_t split, int64_t key);
  [[nodiscard]] SamplerSettings sampler_settings(int32_t split, bool has_lengths) const;
  size_t scan(int32_t split, int64_t& cursor, std::span<int64_t> keys);

  Uses uses_;
  uint64_t seed_;
  Interface<dsh_data> data_;
  std::map<int32_t, OpenSplit> splits_;
  int32_t step_ranks_;
  std::mutex one_at_a_time_;
};

}  // namespace dshost
