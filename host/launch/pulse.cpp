#include "host/launch/pulse.hpp"

#include <nlohmann/json.hpp>

#include "host/watch/postmortem.hpp"

namespace dshost::host {
namespace {

// The rate is that of the last ten minutes, or of the last 300 steps if those took longer.
constexpr std::chrono::seconds kSpacing{2};
constexpr size_t kMostSightings = 300;

double seconds(PulseMeter::Clock::duration time) {
  return std::chrono::duration<double>(time).count();
}

}  // namespace

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Pulse, time, began, activity, step, epoch, planned_steps,
                                   steps_per_second, samples_per_second, seconds_since_step)

std::string Pulse::line() const { return nlohmann::json(*this).dump(); }

std::optional<Pulse> Pulse::parse(std::string_view line) {
  try {
    return nlohmann::json::parse(line).get<Pulse>();
  } catch (const nlohmann::json::exception&) {
    return std::nullopt;
  }
}

void PulseMeter::look(const RankStatus& rank, Clock::time_point now) {
  // The ranks may be started again, from an earlier step.
  if (!rank.began) {
    *this = {};
    return;
  }
  const Sighting seen{now, rank.step, rank.samples};
  if (latest_ && latest_->step == seen.step) return;
  if (latest_ && (recent_.empty() || now - recent_.back().time >= kSpacing)) {
    recent_.push_back(seen);
    if (recent_.size() > kMostSightings) recent_.pop_front();
  }
  latest_ = seen;
}

Pulse PulseMeter::read(const RankStatus& rank, Clock::time_point now) const {
  Pulse pulse{.time = unix_now(),
              .began = rank.began,
              .activity = describe_activity(rank.activity),
              .step = rank.step,
              .epoch = rank.epoch,
              .planned_steps = rank.planned_steps};
  if (!latest_) return pulse;
  pulse.seconds_since_step = seconds(now - latest_->time);
  if (recent_.empty() || latest_->step <= recent_.front().step) return pulse;
  const Sighting& first = recent_.front();
  const double elapsed = seconds(latest_->time - first.time);
  pulse.steps_per_second = static_cast<double>(latest_->step - first.step) / elapsed;
  pulse.samples_per_second = static_cast<double>(latest_->samples - first.samples) / elapsed;
  return pulse;
}

}  // namespace dshost::host
