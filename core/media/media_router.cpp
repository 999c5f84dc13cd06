#include "core/media/media_router.hpp"

#include <chrono>

namespace dshost {
namespace {

// validate, test and predict have no row before their end, and other ranks' items would pile up.
constexpr int64_t kBatchesBetweenDeliveries = 64;

double seconds_since_1970() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

}  // namespace

void MediaRouter::connect(const Plugins& plugins) {
  model_ = &plugins.of_kind("model");
  uint64_t kinds = 0;
  for (const Instance& instance : plugins.all()) {
    const auto sink = find_interface<dsh_media_sink>(instance, DSH_MEDIA_SINK);
    if (!sink || !uses_.ranks.leads()) continue;
    kinds |= sinks_.emplace_back(*sink, sink->ask(&dsh_media_sink::kinds)).second;
  }
  kinds_ = std::stoull(uses_.ranks.gather(std::to_string(kinds)).front());
  std::erase_if(held_, [&](const media::Item& item) { return !admit(item.kind, item.from); });
  uses_.events.set_observer(*this);
}

bool MediaRouter::wanted(int32_t kind) const {
  return kind >= 0 && kind <= DSH_MEDIA_SCALAR && (kinds_ & DSH_MEDIA_BIT(kind)) != 0;
}

bool MediaRouter::admit(int32_t kind, int32_t from) {
  if (from == DSH_MEDIA_RANK_0 && !uses_.ranks.leads()) return false;
  if (in_sanity_check_ || (model_ != nullptr && model_->in_filler)) return false;
  if (!wanted(kind) && !std::exchange(has_warned_, true)) {
    uses_.ranks.host().warn(
        "a plugin logs media, such as images or text, that no plugin keeps; add --plugin logger or "
        "--plugin tensorboard");
  }
  return wanted(kind);
}

void MediaRouter::send(media::Item item) {
  item.rank = uses_.ranks.rank();
  item.time = seconds_since_1970();
  if (started_) {
    item.step = uses_.state.step + (in_step_ ? 1 : 0);
    item.epoch = uses_.state.epoch;
    // --recompute runs a unit again during backward, with whatever it logs.
    const bool repeated = !digests_of_batch_.insert(item.digest()).second;
    if (repeated && uses_.events.activity() == Activity::kBackward) return;
  }
  held_.push_back(std::move(item));
  if (started_ && !uses_.ranks.leads()) uses_.requests.propose(Requests::kMedia);
  if (started_ && !held_before_validation_) deliver_own();
}

void MediaRouter::before(const dsh_event& event) {
  if (event.type == DSH_EVENT_SPAN) return;
  // Any other event comes after a batch's backward pass, so what its listeners log is no filler's.
  model_->in_filler = false;
  digests_of_batch_.clear();

  switch (event.type) {
    case DSH_EVENT_STEP_START:
      in_step_ = true;
      break;
    case DSH_EVENT_STEP_END:
      in_step_ = false;
      others_hold_items_ |= uses_.requests.take(Requests::kMedia) != 0;
      break;
    case DSH_EVENT_EVAL_START:
      in_sanity_check_ = (event.flags & DSH_FLAG_SANITY) != 0;
      if (trains_) held_before_validation_ = held_.size();
      break;
    case DSH_EVENT_EVAL_BATCH:
      if (!trains_ && event.batch % kBatchesBetweenDeliveries == 0) deliver_all();
      break;
    case DSH_EVENT_METRICS:
      // Asking would cost every training row a round, so word of items comes with the gradients.
      if (event.split != DSH_SPLIT_TRAIN || std::exchange(others_hold_items_, false)) deliver_all();
      break;
    case DSH_EVENT_SAVE:
    case DSH_EVENT_RUN_END:
      deliver_all();
      break;
    case DSH_EVENT_FAILURE:
      held_before_validation_.reset();
      if (started_) deliver_own();
      break;
    default:
      break;
  }
}

void MediaRouter::after(const dsh_event& event) {
  switch (event.type) {
    case DSH_EVENT_RUN_START:
      // Only now is it known where the run stands, and are the sinks ready.
      started_ = true;
      for (media::Item& item : std::exchange(held_, {})) send(std::move(item));
      break;
    case DSH_EVENT_EVAL_END:
      if (held_before_validation_ && (event.flags & DSH_FLAG_INTERRUPTED) != 0) {
        held_.resize(*held_before_validation_);
      }
      held_before_validation_.reset();
      in_sanity_check_ = false;
      deliver_own();
      break;
    case DSH_EVENT_RUN_END:
      deliver_all();
      break;
    default:
      break;
  }
}

void MediaRouter::deliver(const media::Item& item) const {
  item.lend([&](const dsh_media_item& lent) {
    for (const auto& [sink, kinds] : sinks_) {
      if ((kinds & DSH_MEDIA_BIT(item.kind)) != 0) sink.call(&dsh_media_sink::receive, &lent);
    }
  });
}

void MediaRouter::deliver_own() {
  if (!uses_.ranks.leads()) return;
  for (const media::Item& item : std::exchange(held_, {})) deliver(item);
}

void MediaRouter::deliver_all() {
  if (kinds_ == 0 || !uses_.ranks.any(!held_.empty())) return;
  const auto packs = uses_.ranks.gather(media::pack(std::exchange(held_, {})));
  if (!uses_.ranks.leads()) return;
  for (const std::string& pack : packs) {
    for (const media::Item& item : media::unpack(pack)) deliver(item);
  }
}

}  // namespace dshost
