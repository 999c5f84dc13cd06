#include "core/resume/rerun_start.hpp"

#include "core/resume/conditions.hpp"
#include "core/store/layout.hpp"

namespace dshost {
namespace {

using nlohmann::json;

// What the run has recorded of its conditions and data, in the form of a checkpoint's `loop`.
json find_record(const RunRecords& records, const json& conditions) {
  if (const auto newest = records.newest_checkpoint()) return newest->info().loop;
  if (const auto summary = records.finished_summary()) return *summary;
  // It failed before its first save, and only its logs tell its size.
  int32_t ranks = 1;
  while (exists(records.path() / kLogsFolder / ("rank-" + std::to_string(ranks) + ".log"))) ++ranks;
  return {{"conditions", as_on_ranks(conditions, ranks)}};
}

}  // namespace

std::optional<store::Checkpoint> last_checkpoint_before(int64_t step, const Job& job,
                                                        const Ranks& ranks) {
  const auto steps = store::find_steps(job.run_dir / kCheckpointsFolder);
  for (auto each = std::reverse_iterator(steps.lower_bound(step)); each != steps.rend(); ++each) {
    try {
      store::Checkpoint checkpoint(each->second);
      if (!checkpoint.can_resume()) continue;
      checkpoint.verify();
      return checkpoint;
    } catch (const store::NewerFormatError&) {
      throw;
    } catch (const std::runtime_error& error) {
      ranks.host().warn(std::string("skipping a checkpoint: ") + error.what());
    }
  }
  return std::nullopt;
}

StartPlan plan_rerun(const RerunUses& uses, std::optional<store::Checkpoint> checkpoint,
                     const json& conditions, DataFiles& files) {
  const Ranks& ranks = uses.ranks;
  StartPlan plan{.checkpoint = std::move(checkpoint), .conditions = conditions};
  const json record =
      plan.checkpoint ? plan.checkpoint->info().loop : find_record(uses.records, conditions);
  json before = record.at("conditions");
  for (const std::string& name : take_missing_plugins(before, conditions)) {
    ranks.host().warn("the rerun lacks the plugin '" + name + "', which alters the result");
  }
  // A resume need not repeat it, and config.json then lacks it.
  const json initial = before.at("result").value("init-from", json());
  if (!plan.checkpoint && initial.is_string() && !uses.config.init_from) {
    throw UsageError(
        "the run began with --init-from, which the rerun needs too; pass --init-from " +
        initial.get<std::string>());
  }

  const std::string changes =
      files.go_on_from(record.value("data", json())) + changes_of_result(before, conditions);
  if (!changes.empty() && !uses.config.allows_changes) {
    throw UsageError("settings that alter the result differ from the run's:" + changes +
                     "\nPass --allow-changes to rerun the step with them.");
  }
  if (const std::string rounding = changes_of_rounding(before, conditions); !rounding.empty()) {
    ranks.host().warn("the step will not match the run's bit for bit:" + rounding);
  }
  carry_over(before, plan.conditions);
  ranks.host().info(plan.checkpoint ? "going on from " + plan.checkpoint->path().string()
                                    : "no checkpoint is earlier, so training starts from step 0");
  return plan;
}

}  // namespace dshost
