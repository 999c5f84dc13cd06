// Holds a run at one step for as long as a test likes, so that no test depends on timing.
#include <unistd.h>

#include <dshost/sdk/plugin.hpp>
#include <filesystem>
#include <fstream>
#include <thread>

namespace {

namespace fs = std::filesystem;

class Gate : public dshost::Plugin {
 public:
  explicit Gate(dshost::Host host) : Plugin(host) {
    on(DSH_EVENT_STEP_END, [this](const dsh_event&) {
      if (run().rank == 0 && run().progress->step == step_) hold();
    });
  }

 private:
  void hold() const {
    const std::string name = fs::path(run().directory).filename();
    std::ofstream(folder_ / (name + ".pid")) << ::getpid() << '\n';
    while (!exists(folder_ / "open") && !exists(folder_ / (name + ".open"))) {
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
    }
  }

  fs::path folder_ = host().option<std::string>("folder");
  int64_t step_ = host().option<int64_t>("step");
};

}  // namespace

DSHOST_PLUGIN(Gate, {
  "name": "gate", "kind": "callback", "help": "Holds a run at one step, for tests",
  "options": [
    {"name": "folder", "type": "path", "required": true,
     "help": "Gets RUN.pid on arrival; the run goes on once 'open' or RUN.open exists"},
    {"name": "step", "type": "int", "required": true, "help": "Wait after this step"}
  ]
});
