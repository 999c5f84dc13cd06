// One pass over a split without training, through each of its named sets in turn. It leaves no
// trace on the training that it interrupts.
#pragma once

#include <deque>
#include <optional>

#include "core/data/loader.hpp"
#include "core/loop/predictions.hpp"
#include "core/model/model_call.hpp"
#include "core/run/metric_log.hpp"
#include "core/run/progress.hpp"
#include "core/run/request_exchange.hpp"

namespace dshost {

class Evaluator {
 public:
  struct Uses {
    const Ranks& ranks;
    Events& events;
    Progress& progress;
    RequestExchange& exchange;
    MetricLog& metric_log;
    ModelWeights& weights;
    ModelRunner& model;
  };

  Evaluator(const Uses& uses, const Config& config, DataSource& data, int32_t split);

  // Collective. Records the metrics, unless the run must suspend first: then it returns false.
  bool evaluate(uint32_t row_flags, Predictions* predictions = nullptr);

  // Collective. Tries a few batches, so that a fault shows before hours of training.
  void check_sanity(int64_t batches);

  [[nodiscard]] int64_t samples_seen() const { return samples_seen_; }

 private:
  // A named set, or else the whole split.
  struct Part {
    Part(DataSource& data, int32_t split, bool load_fillers, const NamedKeys* only)
        : loader(data, split, load_fillers, only) {}

    Loader loader;
    std::optional<int64_t> limit;  // on its batches
    Meters meters;                 // a named set's own
  };

  void add_part(DataSource& data, const NamedKeys* only);
  [[nodiscard]] std::optional<int64_t> rounds_for(std::optional<int64_t> batches) const;
  // `most` is a further limit on each part's batches.
  std::optional<Row> run(std::optional<int64_t> most, uint32_t flags, Predictions* predictions);
  void run_parts(dsh_event& event, std::optional<int64_t> most, Meters& meters,
                 Predictions* predictions);
  void run_part(int64_t index, dsh_event& event, std::optional<int64_t> most, Meters& meters,
                Predictions* predictions);
  Row take_row(Meters& meters);
  void run_batch(const Batch& batch, Meters& meters, Predictions* predictions);

  Uses uses_;
  const Config* config_;
  // A limit counts each rank's batches, but under --invariant those of all ranks.
  int64_t batches_in_a_round_;
  int32_t split_;
  std::deque<Part> parts_;
  int64_t samples_seen_ = 0;
};

}  // namespace dshost
