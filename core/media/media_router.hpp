// Decides which media is kept, and brings it from every rank to rank 0's sinks.
#pragma once

#include <set>
#include <utility>
#include <vector>

#include "core/media/item.hpp"
#include "core/run/events.hpp"
#include "core/run/loop_state.hpp"
#include "core/run/ranks.hpp"
#include "core/run/requests.hpp"

namespace dshost {

class MediaRouter : EventObserver {
 public:
  struct Uses {
    const Ranks& ranks;
    const LoopState& state;
    Events& events;
    Requests& requests;
  };

  MediaRouter(const Uses& uses, bool trains) : uses_(uses), trains_(trains) {}

  // Collective. Finds the sinks, and begins to follow the run's events. Call it once the plugins
  // are created, and before the first event.
  void connect(const Plugins& plugins);

  [[nodiscard]] bool wanted(int32_t kind) const;
  // Whether an item logged now would be kept. Warns, once, if it is only for want of a sink.
  bool admit(int32_t kind, int32_t from);
  void send(media::Item item);

 private:
  void before(const dsh_event& event) override;
  void after(const dsh_event& event) override;

  void deliver(const media::Item& item) const;
  void deliver_own();
  // Collective.
  void deliver_all();

  Uses uses_;
  bool trains_;
  const Instance* model_ = nullptr;
  std::vector<std::pair<Interface<dsh_media_sink>, uint64_t>> sinks_;  // with their kinds
  uint64_t kinds_ = DSH_MEDIA_ALL_KINDS;
  bool has_warned_ = false;

  std::vector<media::Item> held_;
  std::set<uint64_t> digests_of_batch_;
  bool started_ = false;
  bool in_step_ = false;
  bool in_sanity_check_ = false;
  bool others_hold_items_ = false;  // alike on all ranks
  // During a validation that a stop may yet undo: how many items were held before it.
  std::optional<size_t> held_before_validation_;
};

}  // namespace dshost
