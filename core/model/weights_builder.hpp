// Takes a model's declarations of weights, and passes them unit by unit to the strategy.
#pragma once

#include <deque>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "core/model/model_weights.hpp"

namespace dshost {

class WeightsBuilder {
 public:
  WeightsBuilder(const ModelConfig& config, const Ranks& ranks, uint64_t seed,
                 const Interface<dsh_strategy>& strategy, std::deque<Weight>& weights);

  [[nodiscard]] const dsh_builder* table() const { return &service_; }

  // Hands over the root unit, and checks the whole.
  void finish();

 private:
  using BuilderService = Service<dsh_builder, WeightsBuilder>;

  struct OpenUnit {
    int32_t id;
    std::string name;
    std::vector<Weight> weights;
  };

  void add_weight(const dsh_weight_spec* spec);
  void begin_unit(const char* name, int32_t* id);
  void end_unit();

  [[nodiscard]] size_t find_optimizer(const char* name) const;
  bool is_named_by(const char* option, const std::string& patterns, const Weight& weight);
  void decide_training(Weight& weight);
  void place(OpenUnit& unit);
  void check_patterns_matched() const;

  const ModelConfig* config_;
  c10::Device device_;
  uint64_t seed_;
  const Interface<dsh_strategy>* strategy_;
  std::deque<Weight>* placed_;
  BuilderService service_;

  OpenUnit root_{.id = DSH_ROOT_UNIT};
  std::optional<OpenUnit> unit_;
  int32_t unit_count_ = 0;
  std::vector<at::Tensor> root_generators_;
  std::set<std::string> names_;
  std::map<const void*, std::pair<int32_t, size_t>> homes_;  // a tensor's unit, and place in it
  std::map<std::string, bool> patterns_matched_;             // by "option 'pattern'"
};

}  // namespace dshost
