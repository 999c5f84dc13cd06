// Writes a line a step to collectives-RANK, with a letter for each call into the group.
#include <dshost/group.h>

#include <dshost/sdk/plugin.hpp>
#include <fstream>

namespace {

struct Tap {
  dsh_group real{};
  std::ofstream log;
};

// The table's functions have no room for a context of ours.
Tap& tap() {
  static Tap only;
  return only;
}

template <auto Function, char Letter, class... Arguments>
dsh_error* noted(const dsh_group* group, Arguments... arguments) {
  tap().log << Letter << std::flush;
  return (tap().real.*Function)(group, arguments...);
}

class Wiretap : public dshost::Plugin {
 public:
  explicit Wiretap(dshost::Host host) : Plugin(host) {
    tap().log.open(std::string(run().directory) + "/collectives-" + std::to_string(run().rank));
    on(DSH_EVENT_STEP_START, [](const dsh_event&) { tap().log << '\n'; });

    // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): every plugin holds this very table
    auto& group = const_cast<dsh_group&>(host.service<dsh_group>(DSH_GROUP));
    tap().real = group;
    group.sum = noted<&dsh_group::sum, 's'>;
    group.broadcast = noted<&dsh_group::broadcast, 'b'>;
    group.all_gather = noted<&dsh_group::all_gather, 'g'>;
    group.sum_scatter = noted<&dsh_group::sum_scatter, 'r'>;
    group.wait = noted<&dsh_group::wait, '.'>;

    on(DSH_EVENT_STEP_END, [](const dsh_event&) {});
    if (host.option<bool>("promise")) promise(DSH_PROMISE_NO_STEP_METRICS);
  }
};

}  // namespace

DSHOST_PLUGIN(Wiretap, {
  "name": "wiretap", "kind": "callback", "help": "Records collectives, for tests",
  "options": [
    {"name": "promise", "type": "bool", "default": true, "help": "Promise to log no metrics"}
  ]
});
