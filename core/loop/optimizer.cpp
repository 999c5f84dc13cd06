#include "core/loop/optimizer.hpp"

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <cmath>
#include <dshost/sdk/tensor.hpp>
#include <tuple>

namespace dshost {

Optimizer::Optimizer(Context& context, const Network& network, size_t index)
    : context_(&context),
      identity_(&network.objectives().optimizers.at(index)),
      schedule_scope_(identity_->scope("sched")),
      rule_(require_interface<dsh_optimizer>(context.plugins.of_scope(identity_->scope("optim")),
                                             DSH_OPTIMIZER)),
      schedule_(
          require_interface<dsh_schedule>(context.plugins.of_scope(schedule_scope_), DSH_SCHEDULE)),
      base_rate_(context.settings.get<double>(identity_->scope("optim") + ".lr")),
      by_epoch_(context.settings.get<std::string>(schedule_scope_ + ".interval") == "epoch"),
      device_(context.device()) {
  while (const char* name = rule_.ask(&dsh_optimizer::slot_name, slot_names_.size())) {
    slot_names_.emplace_back(name);
  }

  const auto decay = context.settings.get<double>(identity_->scope("optim") + ".layer-decay");
  const int32_t top = std::ranges::max_element(network.weights(), {}, &Weight::layer)->layer;
  if (decay != 1 && top == 0) {
    throw UsageError("--optim.layer-decay needs a model that numbers its layers");
  }
  const std::string metric =
      network.objectives().optimizers.size() > 1 ? "lr/" + identity_->name : "lr";
  rate_scales_[metric] = 1;
  if (index == 0) rate_scales_["lr"] = 1;
  for (const Weight& weight : network.weights()) {
    if (weight.optimizer != index || weight.pass == DSH_NO_PASS) continue;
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
  own_dials_ = at::zeros({std::ssize(members_) * 2}, at::device(device_).dtype(at::kFloat));
  attach(own_dials_);
}

void Optimizer::plan(int64_t steps, int64_t epochs, bool length_may_differ) {
  const int64_t length = by_epoch_ ? epochs : steps;
  schedule_state_ = &context_->state.schedules[schedule_scope_];
  int64_t& total = schedule_state_->total;
  if (const auto given = context_->settings.find<int64_t>(schedule_scope_ + ".total")) {
    total = *given;
  } else if (total == 0) {
    total = length;
  } else if (length_may_differ && length > 0 && length != total) {
    if (context_->leads() && rate_at(length - 1, total) != rate_at(length - 1, length)) {
      context_->host.info(c10::str("the schedule is ", length > total ? "stretched" : "shortened",
                                   " from ", total, " to ", length,
                                   by_epoch_ ? " epochs" : " steps", ", the run's new length"));
    }
    total = length;
  }
}

double Optimizer::rate_at(int64_t done, int64_t total) const {
  const dsh_schedule_point point{
      .size = DSH_SCHEDULE_POINT_SIZE, .base_rate = base_rate_, .done = done, .total = total};
  double rate = 0;
  schedule_.call(&dsh_schedule::rate, &point, &rate);
  if (!std::isfinite(rate) || rate < 0) {
    throw std::runtime_error(
        c10::str("the schedule '", schedule_.instance().name, "' gave the rate ", rate));
  }
  return rate;
}

double Optimizer::next_rate(int64_t uncounted_updates) const {
  return rate_at(by_epoch_ ? context_->state.epoch : schedule_state_->updates + uncounted_updates,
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

void Optimizer::list_slots(std::vector<at::Tensor>& tensors) const {
  for (const Member& member : members_) {
    tensors.insert(tensors.end(), member.slots.begin(), member.slots.end());
  }
}

void Optimizer::save(const SliceWriter& target) const {
  for (const Member& member : members_) {
    const Weight& weight = *member.weight;
    for (size_t slot = 0; slot < slot_names_.size(); ++slot) {
      target.put(weight.name() + "/" + slot_names_[slot], weight, member.slots[slot]);
    }
    target.put_count(weight.name() + "/step", weight, member.updates);
  }
}

void Optimizer::load(const SliceReader& source) {
  size_t without_state = 0;
  for (Member& member : members_) {
    const std::string stem = member.weight->name() + "/";
    const auto is_saved = [&](const std::string& slot) { return source.contains(stem + slot); };
    // Only --allow-changes leads here: another optimizer, or a weight that was frozen.
    if (!is_saved("step") || !std::ranges::all_of(slot_names_, is_saved)) {
      ++without_state;
      continue;
    }
    member.updates = source.read_count(stem + "step");
    for (size_t slot = 0; slot < slot_names_.size(); ++slot) {
      source.read(stem + slot_names_[slot], *member.weight, member.slots[slot]);
    }
  }
  if (without_state > 0) {
    context_->warn_once(c10::str("the checkpoint has no '", rule_.instance().name, "' state for ",
                                 without_state, " parameters; theirs starts afresh"));
  }
}

}  // namespace dshost
