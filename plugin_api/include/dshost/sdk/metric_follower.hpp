// The base of a plugin that steers training by a metric, and so must resume exactly.
#pragma once

#include <dshost/sdk/monitor.hpp>
#include <dshost/sdk/state.hpp>
#include <string>

namespace dshost {

// The base of a plugin that acts on a metric, as early stopping does. `Base` is Plugin or another
// of the SDK's bases, such as Schedule.
template <class Base = Plugin>
class MetricFollower : public Base {
 public:
  // `scope` is the prefix of the plugin's flags. `in_vain` ends the warning that is given if the
  // run never reports the metric, as in "it could not stop early".
  MetricFollower(Host host, const std::string& scope, const std::string& in_vain)
      : Base(host), monitor_(host, scope) {
    if (this->run().command != DSH_FIT) return;
    this->on(DSH_EVENT_METRICS, [this](const dsh_event& row) {
      const auto value = monitor_.read(row);
      if (!value || (row.flags & DSH_FLAG_CLOSING) != 0) return;
      observed_ = true;
      observe(*value);
    });
    this->on(DSH_EVENT_SAVE, [this, host](const dsh_event& event) {
      const State state(host, event);
      state.put_bytes("goal", monitor_.goal());
      state.put("observed", observed_);
      save(state);
    });
    this->on(DSH_EVENT_LOAD, [this, host](const dsh_event& event) {
      const State state(host, event);
      const bool same_goal = state.get_bytes("goal") == monitor_.goal();
      if (same_goal) state.get("observed", observed_);
      load(state, same_goal);
    });
    this->on(DSH_EVENT_RUN_END, [this, host, scope, in_vain](const dsh_event& event) {
      if (observed_ || this->run().rank != 0 || (event.flags & DSH_FLAG_SUSPENDED) != 0) return;
      host.warn("the run never reported " + monitor_.name() + ", so " + in_vain +
                "; without validation, use --" + scope + ".monitor train/loss");
    });
  }

 protected:
  // Receives each value of the metric. All ranks get the same ones.
  virtual void observe(double value) = 0;
  virtual void save(const State& state) const = 0;
  // If `same_goal` is false, the saved scores belong to another metric or mode.
  virtual void load(const State& state, bool same_goal) = 0;

  [[nodiscard]] const Monitor& monitor() const { return monitor_; }

 private:
  Monitor monitor_;
  bool observed_ = false;
};

}  // namespace dshost
