#include "host/infer/shared_accelerator.hpp"

#include "host/base/error.hpp"
#include "host/load/host_table.hpp"
#include "host/load/job_plugin.hpp"

namespace dshost::host {
namespace {

struct Shared {
  explicit Shared(const Plan& first)
      : settings(first.settings), plugin(load_job_plugin(first.plugins.front())) {
    Host(&table).check(plugin.table->create(&table, &self));
  }

  Settings settings;
  JobPlugin plugin;
  HostContext context{settings, Log(DSH_LOG_WARNING)};
  HostTable table{context, plugin.name, plugin.scope};
  void* self = nullptr;
};

Shared* shared = nullptr;

constexpr dsh_plugin kStandIn{
    .size = DSH_PLUGIN_SIZE,
    .create = [](const dsh_host* /*host*/, void** self) -> dsh_error* {
      *self = shared->self;
      return nullptr;
    },
    .get_interface = [](void* self,
                        const char* id) { return shared->plugin.table->get_interface(self, id); }};

}  // namespace

JobPlugin shared_accelerator(const Plan& plan) {
  if (shared == nullptr) shared = new Shared(plan);
  for (const auto& [name, setting] : plan.settings.all()) {
    if (!name.starts_with(shared->plugin.scope + ".") || setting.origin.empty()) continue;
    if (shared->settings[name] == setting.value) continue;
    throw UsageError(name + " is " + shared->settings.text(name) +
                     " for this whole process, since the first model was opened with that");
  }
  JobPlugin plugin = shared->plugin;
  plugin.table = &kStandIn;
  return plugin;
}

}  // namespace dshost::host
