#include "core/loop/optimizer.hpp"

#include <algorithm>
#include <cmath>
#include <dshost/sdk/tensor.hpp>

#include "core/loop/limits.hpp"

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
      by_epoch_(context.settings.get<std::string>(schedule_scope_ + ".interval") == "epoch") {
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
    members_.push_back(std::move(member));
  }
}

void Optimizer::plan(int64_t steps, int64_t epochs) {
  const int64_t length = by_epoch_ ? epochs : steps;
  schedule_state_ = &context_->state.schedules[schedule_scope_];
  int64_t& total = schedule_state_->total;
  if (total == 0) total = length;
  // Skipped steps shorten a run that is limited by epochs, whether or not it is resumed.
  const int64_t without_skips =
      by_epoch_ ? length
                : *tighter(steps + context_->state.skipped_steps, Limits(context_->settings).steps);
  const auto differs = [&](int64_t other) { return std::abs(other - total) > total / 100; };
  if (const auto given = context_->settings.find<int64_t>(schedule_scope_ + ".total")) {
    total = *given;
  } else if (length > 0 && differs(length) && differs(without_skips) &&
             rate_at(length - 1, total) != rate_at(length - 1, length)) {
    context_->warn_once(c10::str(
        "the schedule keeps its first length, ", total, ", though the run's is now ", length,
        ", so the last rate will be ", rate_at(length - 1, total), "; to stretch it, pass --",
        schedule_scope_, ".total ", length, " --allow-changes"));
  }
}

void Optimizer::report_rates(Row& row) const {
  for (const auto& [name, scale] : rate_scales_) row[name] = last_rate_ * scale;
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

void Optimizer::update(const at::Tensor& skip) {
  ScheduleState& schedule = *schedule_state_;
  last_rate_ = rate_at(by_epoch_ ? context_->state.epoch : schedule.updates, schedule.total);
  last_updated_.clear();
  for (Member& member : members_) {
    if (member.weight->slice->gradient == nullptr) continue;
    ++member.updates;
    last_updated_.push_back(&member);
  }
  std::ranges::stable_sort(last_updated_, {}, &Member::group);
  for (auto first = last_updated_.begin(), end = first; first != last_updated_.end(); first = end) {
    end =
        std::ranges::upper_bound(first, last_updated_.end(), (*first)->group(), {}, &Member::group);
    update_alike({first, end}, skip);
  }
  ++schedule.updates;
}

void Optimizer::take_back() {
  for (Member* member : last_updated_) --member->updates;
  --schedule_state_->updates;
}

void Optimizer::update_alike(std::span<Member* const> members, const at::Tensor& skip) {
  const size_t count = members.size();
  handles_.resize((2 + slot_names_.size()) * count);
  for (size_t i = 0; i < count; ++i) {
    handles_[i] = members[i]->weight->slice->values;
    handles_[count + i] = members[i]->weight->slice->gradient;
    for (size_t slot = 0; slot < slot_names_.size(); ++slot) {
      handles_[(2 + slot) * count + i] = lend(members[i]->slots[slot]);
    }
  }
  const Member& first = *members.front();
  const dsh_update update{.size = DSH_UPDATE_SIZE,
                          .decay = first.weight->is(DSH_WEIGHT_NO_DECAY) ? 0 : 1,
                          .number = first.updates,
                          .rate = last_rate_ * first.rate_scale,
                          .count = count,
                          .values = handles_.data(),
                          .gradients = handles_.data() + count,
                          .slots = handles_.data() + 2 * count,
                          .skip = lend(skip)};
  rule_.call(&dsh_optimizer::update, &update);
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
