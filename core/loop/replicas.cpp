#include "core/loop/replicas.hpp"

#include <dshost/replica.h>

#include "core/job.hpp"
#include "core/store/layout.hpp"
#include "core/store/restoration.hpp"
#include "core/store/run_files.hpp"

namespace dshost {
namespace {

using nlohmann::json;

bool resumes_its_own(const Context& context) {
  const auto resume = context.settings.get<std::string>("resume");
  return resume == "auto" || resume == "last" || resume == "best";
}

bool has_nothing_to_resume(const Context& context, const RunDirectory& directory) {
  return store::find_steps(context.job.run_dir / kCheckpointsFolder).empty() &&
         !directory.finished_summary();
}

}  // namespace

void restore_lost_run(const Context& context, const RunDirectory& directory) {
  static_assert(std::string_view(DSH_RUN_ID_FILE) == kRunIdFile);
  const store::Restoration restoration(context.job.run_dir);
  const auto warn = [&](const std::string& text) { context.host.warn(text); };
  if (context.leads()) restoration.recover(warn);

  json settings = context.job.result_settings;
  if (context.settings.find<int64_t>("global-batch-size")) settings.erase("batch-size");
  const std::string text = settings.dump();
  for (const Instance& plugin : context.plugins.all()) {
    const auto replica = find_interface<dsh_replica>(plugin, DSH_REPLICA);
    if (!replica || (*replica)->restore == nullptr) continue;
    const auto ask = [&](const char* folder) {
      const bool is_lost = folder != nullptr && has_nothing_to_resume(context, directory);
      const dsh_restore request{DSH_RESTORE_SIZE, text.c_str(), folder, is_lost ? 1 : 0};
      replica->call(&dsh_replica::restore, &request);
    };
    if (context.leads() && resumes_its_own(context)) {
      restoration.restore([&](const std::filesystem::path& folder) { ask(folder.c_str()); }, warn);
    } else {
      ask(nullptr);
    }
  }
}

void let_replicas_catch_up(const Context& context) {
  for (const Instance& plugin : context.plugins.all()) {
    const auto replica = find_interface<dsh_replica>(plugin, DSH_REPLICA);
    if (replica && (*replica)->catch_up != nullptr) replica->call(&dsh_replica::catch_up);
  }
}

}  // namespace dshost
