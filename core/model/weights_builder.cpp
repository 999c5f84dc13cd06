#include "core/model/weights_builder.hpp"

#include <fnmatch.h>

#include <algorithm>
#include <dshost/sdk/tensor.hpp>
#include <sstream>

#include "core/run/generators.hpp"

namespace dshost {

WeightsBuilder::WeightsBuilder(const ModelConfig& config, const Ranks& ranks, uint64_t seed,
                               const Interface<dsh_strategy>& strategy, std::deque<Weight>& weights)
    : config_(&config),
      device_(ranks.device()),
      seed_(seed),
      strategy_(&strategy),
      placed_(&weights),
      service_(*this, ranks.host(),
               {.size = DSH_BUILDER_SIZE,
                .add_weight = BuilderService::serve<&WeightsBuilder::add_weight>,
                .begin_unit = BuilderService::serve<&WeightsBuilder::begin_unit>,
                .end_unit = BuilderService::serve<&WeightsBuilder::end_unit>}) {
  seed_generators(device_, derive_seed(seed, SeedUse::kRootUnit, 1));
}

void WeightsBuilder::add_weight(const dsh_weight_spec* spec) {
  const std::string name = spec->name != nullptr ? spec->name : "";
  const at::Tensor tensor = borrow(spec->tensor);
  if (name.empty() || !tensor.defined())
    throw std::invalid_argument("a weight needs a name and a tensor");
  if (!names_.insert(name).second)
    throw std::invalid_argument("two weights are named '" + name + "'");

  OpenUnit& unit = unit_ ? *unit_ : root_;
  const auto [home, is_new] = homes_.try_emplace(spec->tensor, unit.id, unit.weights.size());
  if (!is_new) {
    if (home->second.first != unit.id) {
      throw std::invalid_argument("'" + name + "' is tied to a weight of another unit; declare " +
                                  "both outside any unit");
    }
    unit.weights[home->second.second].names.push_back(name);
    return;
  }
  unit.weights.push_back(
      {.names = {name},
       .tensor = tensor,
       .shape = tensor.sizes().vec(),
       .info = {.size = DSH_WEIGHT_SIZE, .flags = spec->flags, .elements = tensor.numel()},
       .unit = unit.id,
       .optimizer = find_optimizer(spec->optimizer),
       .rate_scale = spec->rate_scale != 0 ? spec->rate_scale : 1,
       .layer = spec->layer});
}

void WeightsBuilder::begin_unit(const char* name, int32_t* id) {
  if (unit_) throw std::invalid_argument("a unit cannot begin inside '" + unit_->name + "'");
  unit_ = OpenUnit{.id = unit_count_++, .name = name};
  *id = unit_->id;
  root_generators_ = generator_states(device_);
  seed_generators(device_, derive_seed(seed_, SeedUse::kUnit, *id));
}

void WeightsBuilder::end_unit() {
  if (!unit_) throw std::invalid_argument("end_unit came without begin_unit");
  place(*unit_);
  unit_.reset();
  set_generator_states(device_, root_generators_);
}

void WeightsBuilder::finish() {
  if (unit_) throw std::invalid_argument("the model left its unit '" + unit_->name + "' open");
  place(root_);
  if (!config_->trains || config_->is_routine) return;

  check_patterns_matched();
  if (unit_count_ == 0 && config_->recomputes) {
    throw UsageError(
        "--recompute repeats one unit (a block of layers) at a time, and this model declares none; "
        "drop --recompute, or declare units in the model");
  }
  for (int32_t pass = 0; pass < std::ssize(config_->losses); ++pass) {
    if (std::ranges::find(*placed_, pass, &Weight::pass) != placed_->end()) continue;
    throw UsageError("no parameter is trained by the model's '" + config_->losses[pass] + "'");
  }
}

size_t WeightsBuilder::find_optimizer(const char* name) const {
  if (name == nullptr) return 0;
  const auto& optimizers = config_->optimizers;
  const auto found = std::ranges::find(optimizers, name, &OptimizerConfig::name);
  if (found == optimizers.end()) {
    throw std::invalid_argument(std::string("the manifest lists no optimizer '") + name + "'");
  }
  return found - optimizers.begin();
}

bool WeightsBuilder::is_named_by(const char* option, const std::string& patterns,
                                 const Weight& weight) {
  std::istringstream list(patterns);
  bool named = false;
  for (std::string pattern; std::getline(list >> std::ws, pattern, ',');) {
    pattern.erase(pattern.find_last_not_of(' ') + 1);
    if (pattern.empty()) continue;
    const bool matches = std::ranges::any_of(weight.names, [&](const std::string& name) {
      return fnmatch(pattern.c_str(), name.c_str(), 0) == 0;
    });
    patterns_matched_[std::string("--optim.") + option + " '" + pattern + "'"] |= matches;
    named |= matches;
  }
  return named;
}

void WeightsBuilder::check_patterns_matched() const {
  for (const auto& [pattern, matched] : patterns_matched_) {
    if (matched) continue;
    throw UsageError(pattern + " matches no parameter; this model's parameters have names like '" +
                     placed_->front().name() + "'");
  }
}

void WeightsBuilder::decide_training(Weight& weight) {
  if (weight.is(DSH_WEIGHT_BUFFER)) return;
  const OptimizerConfig& optimizer = config_->optimizers[weight.optimizer];
  if (is_named_by("no-decay", optimizer.no_decay, weight)) weight.info.flags |= DSH_WEIGHT_NO_DECAY;
  if (is_named_by("freeze", optimizer.freeze, weight)) weight.info.flags |= DSH_WEIGHT_FROZEN;

  const bool trained = !weight.is(DSH_WEIGHT_FROZEN) && config_->trains;
  if (trained && weight.tensor.scalar_type() != at::kFloat) {
    throw std::invalid_argument(
        "the parameter '" + weight.name() +
        "' is not fp32; keep trained parameters in fp32, and use --precision for mixed precision");
  }
  if (!weight.tensor.is_leaf()) {
    throw std::invalid_argument("the parameter '" + weight.name() +
                                "' is not a leaf tensor: it was computed from another");
  }
  weight.tensor.set_requires_grad(trained);
  if (trained) weight.pass = optimizer.pass;
}

void WeightsBuilder::place(OpenUnit& unit) {
  std::vector<const dsh_weight*> infos;
  std::vector<dsh_tensor*> tensors;
  std::vector<int32_t> passes;
  for (Weight& declared : unit.weights) {
    Weight& weight = placed_->emplace_back(std::move(declared));
    weight.info.name = weight.name().c_str();
    decide_training(weight);
    infos.push_back(&weight.info);
    tensors.push_back(lend(weight.tensor));
    passes.push_back(weight.pass);
  }
  const dsh_unit table{.size = DSH_UNIT_SIZE,
                       .id = unit.id,
                       .name = unit.name.c_str(),
                       .count = infos.size(),
                       .weights = infos.data(),
                       .tensors = tensors.data(),
                       .passes = passes.data()};
  strategy_->call(&dsh_strategy::add_unit, &table);
}

}  // namespace dshost
