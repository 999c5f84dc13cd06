// Ends the run once the validation loss has been below a goal several times in a row.
#include <dshost/sdk/plugin.hpp>
#include <dshost/sdk/state.hpp>

namespace {

class Goal : public dshost::Plugin {
 public:
  explicit Goal(dshost::Host host) : Plugin(host) {
    on(DSH_EVENT_METRICS, [this](const dsh_event& row) { judge(row); });
    // What steers the run goes into its checkpoints, or a resumed run would differ.
    on(DSH_EVENT_SAVE,
       [this, host](const dsh_event& event) { dshost::State(host, event).put("streak", streak_); });
    on(DSH_EVENT_LOAD,
       [this, host](const dsh_event& event) { dshost::State(host, event).get("streak", streak_); });
  }

 private:
  void judge(const dsh_event& row) {
    const std::optional<double> loss = dshost::find_metric(row, "val/loss");
    // The extra validation at the end of a run must not count, since the run may be extended.
    if (!loss || (row.flags & DSH_FLAG_CLOSING) != 0) return;
    streak_ = *loss < host().option<double>("goal") ? streak_ + 1 : 0;
    if (streak_ < host().option<int64_t>("times")) return;
    host().info("the goal is reached");
    request(DSH_REQUEST_FINISH, DSH_FROM_ALL_RANKS);  // every rank sees the same metrics
  }

  int64_t streak_ = 0;
};

}  // namespace

DSHOST_PLUGIN(Goal, {
  "name": "my_cpp_callback", "kind": "callback", "version": "0.1", "steers": true,
  "help": "Ends the run once the validation loss is low enough",
  "options": [
    {"name": "goal", "type": "float", "default": 0, "help": "The validation loss to get below"},
    {"name": "times", "type": "int", "default": 2, "min": 1, "help": "How many times in a row"}
  ]
});
