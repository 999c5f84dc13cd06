#include "core/step/optimizer.hpp"

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <dshost/whole_parameters.h>

#include <algorithm>
#include <cmath>
#include <dshost/sdk/tensor.hpp>
#include <tuple>

namespace dshost {
namespace {

std::optional<Interface<dsh_whole_parameters>> whole_parameters_of(const Instance& optimizer) {
  return find_interface<dsh_whole_parameters>(optimizer, DSH_WHOLE_PARAMETERS);
}

bool is_trained_by(const Weight& weight, size_t optimizer) {
  return weight.optimizer == optimizer && weight.pass != DSH_NO_PASS;
}

// Collective.
void describe_parameters(const Interface<dsh_whole_parameters>& rule, const ModelWeights& weights,
                         size_t optimizer) {
  struct Description {
    std::vector<const char*> names;
    dsh_parameter parameter;
  };
  std::deque<Description> descriptions;
  std::vector<const dsh_parameter*> parameters;
  for (const Weight& weight : weights.all()) {
    if (weight.is(DSH_WEIGHT_BUFFER)) continue;
    auto& [names, parameter] = descriptions.emplace_back();
    for (const std::string& name : weight.names) names.push_back(name.c_str());
    parameter = {.size = DSH_PARAMETER_SIZE,
                 .trained = is_trained_by(weight, optimizer) ? 1 : 0,
                 .name_count = names.size(),
                 .names = names.data(),
                 .dimensions = weight.shape.size(),
                 .shape = weight.shape.data(),
                 .slice = weight.slice};
    parameters.push_back(&parameter);
  }
  rule.call(&dsh_whole_parameters::start, parameters.data(), parameters.size(),
            weights.diverges() ? 1 : 0);
}

}  // namespace

Optimizer::Optimizer(const Plugins& plugins, const ModelWeights& weights, size_t index,
                     LoopState& state)
    : config_(&weights.config().optimizers.at(index)),
      state_(&state),
      rule_(require_interface<dsh_optimizer>(plugins.of_scope(config_->scope), DSH_OPTIMIZER)),
      schedule_(
          require_interface<dsh_schedule>(plugins.of_scope(config_->schedule_scope), DSH_SCHEDULE)),
      device_(weights.device()) {
  while (const char* name = rule_.ask(&dsh_optimizer::slot_name, slot_names_.size())) {
    slot_names_.emplace_back(name);
  }

  const double decay = config_->layer_decay;
  const int32_t top = std::ranges::max_element(weights.all(), {}, &Weight::layer)->layer;
  if (decay != 1 && top == 0) {
    throw UsageError(
        "--optim.layer-decay needs a model that numbers its layers, and this one does not; drop "
        "the option");
  }
  const std::string metric = weights.config().optimizers.size() > 1 ? "lr/" + config_->name : "lr";
  rate_scales_[metric] = 1;
  if (index == 0) rate_scales_["lr"] = 1;
  for (const Weight& weight : weights.all()) {
    if (!is_trained_by(weight, index)) continue;
    Member member{&weight, weight.rate_scale * std::pow(decay, top - weight.layer)};
    // Other ranks' weights too, since rows are alike on all.
    if (member.rate_scale != 1)
      rate_scales_[c10::str(metric, "/x", member.rate_scale)] = member.rate_scale;
    if (weight.slice == nullptr) continue;
    const at::Tensor values = borrow(weight.slice->values);
    std::generate_n(std::back_inserter(member.slots), slot_names_.size(),
                    [&] { return values.new_zeros(values.sizes()); });
    device_ = values.device();
    members_.push_back(std::move(member));
  }
  is_offloaded_ = device_ != weights.device();
  own_dials_ = at::zeros({std::ssize(members_) * 2}, at::device(device_).dtype(at::kFloat));
  attach(own_dials_);
  if (const auto whole = whole_parameters_of(plugin())) describe_parameters(*whole, weights, index);
}

std::string Optimizer::plan(int64_t steps, int64_t epochs, bool length_may_differ) {
  const int64_t length = config_->counts_epochs ? epochs : steps;
  schedule_state_ = &state_->schedules[config_->schedule_scope];
  int64_t& total = schedule_state_->total;
  if (config_->schedule_length || total == 0) {
    total = config_->schedule_length.value_or(length);
    return "";
  }
  if (!length_may_differ || length == 0) return "";
  const int64_t before = std::exchange(total, length);
  if (rate_at(length - 1, before) == rate_at(length - 1, length)) return "";
  return c10::str("the schedule is ", length > before ? "stretched" : "shortened", " from ", before,
                  " to ", length, config_->counts_epochs ? " epochs" : " steps",
                  ", the run's new length");
}

double Optimizer::rate_at(int64_t done, int64_t total) const {
  const dsh_schedule_point point{
      .size = DSH_SCHEDULE_POINT_SIZE, .base_rate = config_->rate, .done = done, .total = total};
  double rate = 0;
  schedule_.call(&dsh_schedule::rate, &point, &rate);
  if (!std::isfinite(rate) || rate < 0) {
    throw std::runtime_error(c10::str("the schedule '", schedule_.instance().name,
                                      "' gave the invalid learning rate ", rate));
  }
  return rate;
}

double Optimizer::next_rate(int64_t uncounted_updates) const {
  return rate_at(
      config_->counts_epochs ? state_->epoch : schedule_state_->updates + uncounted_updates,
      schedule_state_->total);
}

void Optimizer::attach(const at::Tensor& dials) {
  int64_t next = 0;
  for (Member& member : members_) {
    member.device_rate = dials[next++];
    member.device_number = dials[next++];
  }
}

void Optimizer::use_dials(const at::Tensor& dials) {
  own_dials_.reset();
  attach(dials);
}

void Optimizer::set_dials(std::span<float> dials, const Used* uncounted) const {
  const double rate = next_rate(uncounted != nullptr ? 1 : 0);
  const auto set_number = [&](size_t i, int64_t ahead) {
    dials[2 * i + 1] = static_cast<float>(members_[i].updates + ahead);
  };
  for (size_t i = 0; i < members_.size(); ++i) {
    dials[2 * i] = static_cast<float>(rate * members_[i].rate_scale);
    set_number(i, 1);
  }
  if (uncounted == nullptr) return;
  for (const size_t i : *uncounted) set_number(i, 2);
}

void Optimizer::set_own_dials() const {
  const at::Tensor staged =
      device_.is_cpu() ? own_dials_ : at::empty(own_dials_.sizes(), at::kFloat);
  set_dials({staged.mutable_data_ptr<float>(), dial_count()}, nullptr);
  if (!device_.is_cpu()) own_dials_.copy_(staged);
}

Optimizer::Used Optimizer::update(const Factors& factors) {
  if (own_dials_.defined()) set_own_dials();
  Used used;
  used.reserve(members_.size());
  for (size_t i = 0; i < members_.size(); ++i) {
    if (members_[i].weight->slice->gradient != nullptr) used.push_back(i);
  }
  // Slices that agree in this are updated in one call. A plugin that is given dials reads each
  // slice's number from them.
  const auto group = [&](size_t i) {
    const Member& member = members_[i];
    return std::tuple(member.rate_scale, member.weight->is(DSH_WEIGHT_NO_DECAY),
                      own_dials_.defined() ? member.updates : 0);
  };
  std::ranges::stable_sort(used, {}, group);
  const double rate = next_rate();
  for (auto first = used.begin(), end = first; first != used.end(); first = end) {
    end = std::ranges::upper_bound(first, used.end(), group(*first), {}, group);
    update_alike({first, end}, rate, factors);
  }
  if (const auto whole = whole_parameters_of(plugin())) {
    whole->call(&dsh_whole_parameters::finish_update);
  }
  return used;
}

void Optimizer::count(const Used& used, Row& row) {
  const double rate = next_rate();
  for (const auto& [name, scale] : rate_scales_) row[name] = rate * scale;
  for (const size_t i : used) ++members_[i].updates;
  ++schedule_state_->updates;
}

void Optimizer::update_alike(std::span<const size_t> indices, double rate, const Factors& factors) {
  enum : uint8_t { kValues, kGradients, kNumbers, kCopies, kSlots };
  const size_t count = indices.size();
  handles_.resize((kSlots + slot_names_.size()) * count);
  const auto list = [&](size_t which) { return handles_.data() + which * count; };
  for (size_t i = 0; i < count; ++i) {
    const Member& member = members_[indices[i]];
    list(kValues)[i] = member.weight->slice->values;
    list(kGradients)[i] = member.weight->slice->gradient;
    list(kNumbers)[i] = lend(member.device_number);
    list(kCopies)[i] = lend(member.weight->copy);
    for (size_t slot = 0; slot < slot_names_.size(); ++slot) {
      list(kSlots + slot)[i] = lend(member.slots[slot]);
    }
  }
  const Member& first = members_[indices.front()];
  const dsh_update update{.size = DSH_UPDATE_SIZE,
                          .decay = first.weight->is(DSH_WEIGHT_NO_DECAY) ? 0 : 1,
                          .number = first.updates + 1,
                          .rate = rate * first.rate_scale,
                          .count = count,
                          .values = list(kValues),
                          .gradients = list(kGradients),
                          .slots = list(kSlots),
                          .skip = lend(factors.skip),
                          .device_rate = lend(first.device_rate),
                          .device_numbers = list(kNumbers),
                          .correction = lend(factors.correction),
                          .clip = lend(factors.clip),
                          .copies = first.weight->copy.defined() ? list(kCopies) : nullptr};
  rule_.call(&dsh_optimizer::update, &update);
}

}  // namespace dshost
