// Places the ranks of a SLURM job, stops ahead of its time limit, and requeues it.
#include <dshost/cluster.h>

#include <array>
#include <cmath>
#include <csignal>
#include <cstdlib>
#include <dshost/sdk/directory.hpp>
#include <dshost/sdk/plugin.hpp>

#include "controller.hpp"
#include "environment.hpp"
#include "idle_attempts.hpp"
#include "job_watch.hpp"
#include "srun_note.hpp"
#include "terminal.hpp"
#include "tool.hpp"

namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

constexpr std::chrono::milliseconds kWatchPause = 5min;

int signal_named(const std::string& name) {
  if (name == "USR1") return SIGUSR1;
  if (name == "USR2") return SIGUSR2;
  return name == "INT" ? SIGINT : 0;
}

std::string to_text(Seconds time) { return std::to_string(std::llround(time.count())) + " s"; }

class Slurm : public dshost::Plugin {
 public:
  explicit Slurm(dshost::Host host) : Plugin(host) {
    const bool in_launcher = host.find_service<dsh_run>(DSH_RUN) == nullptr;
    if (!job_ || in_launcher) return;
    on(DSH_EVENT_RUN_START, [this](const dsh_event&) { first_step_ = run().progress->step; });
    on(DSH_EVENT_SAVE, [this](const dsh_event& event) {
      // A signal that comes while the run is saving for another reason did not stop it.
      if ((event.checkpoint->reasons & DSH_REQUEST_SUSPEND) != 0) stopped_by_us_ = is_asked();
    });
    on(DSH_EVENT_RUN_END, [this](const dsh_event& event) {
      if (allows_restarts_) note_->rule_out_restart();
      if ((event.flags & DSH_FLAG_SUSPENDED) != 0) on_suspended();
    });

    if (run().rank != 0) return;
    note_ = slurm::SrunNote::find(std::getenv, *job_);
    if (note_ && !requeues_) note_->forbid_requeue();
    on(DSH_EVENT_RUN_START, [this](const dsh_event&) { allow_restarts(); });
    const std::optional<std::chrono::milliseconds> pause = learn_about_job();
    if (pause) on(DSH_EVENT_RUN_START, [this, pause](const dsh_event&) { watch_job(*pause); });
    if (!pause && !deadline_) return;
    promise(DSH_PROMISE_LATE_CHECKS);
    for (const int32_t event : {DSH_EVENT_RUN_START, DSH_EVENT_STEP_START, DSH_EVENT_EVAL_BATCH}) {
      on(event, [this](const dsh_event&) { watch_clock(); });
    }
  }

  const void* find_interface(std::string_view id) override {
    static constexpr dsh_cluster kTable{.size = DSH_CLUSTER_SIZE,
                                        .discover = forward<&Slurm::discover>};
    return id == DSH_CLUSTER ? &kTable : Plugin::find_interface(id);
  }

 private:
  void discover(dsh_placement* placement) {
    if (!job_) return;
    name_ = name_of_job();
    placement->job_id = name_.c_str();
    // A requeue sets dshost-srun's count back, and the number must still grow.
    placement->restarted = static_cast<int32_t>(
        (job_->restarts << 16U) + std::min<uint32_t>(job_->step_restarts.value_or(0), UINT16_MAX));
    placement->restarts_all = job_->step_restarts ? 1 : 0;
    if (placement->is_placed != 0) return;
    const std::optional<slurm::Task> task =
        slurm::read_task(std::getenv, slurm::is_typed_into_task);
    if (!task) {
      placement->cores = static_cast<int32_t>(job_->cores_on_node);
      explain_missing_srun();
      return;
    }
    meeting_host_ = choose_meeting_host(*task);
    placement->process_count = task->count;
    placement->process = task->index;
    placement->local_count = task->local_count;
    placement->local_process = task->local_index;
    placement->one_rank = task->one_rank ? 1 : 0;
    placement->cores = task->cores;
    placement->gpus = task->gpus;
    placement->is_task = 1;
    placement->host = meeting_host_.c_str();
    placement->port = host().option<std::optional<int32_t>>("port").value_or(
        slurm::derive_port(job_->number, task->step));
  }

  // A process that is alone in its job starts its own ranks again.
  void allow_restarts() {
    const auto count = host().setting<int64_t>("max-restarts");
    if (!note_ || !job_->step_restarts || count == 0) return;
    const std::optional<slurm::Task> task =
        slurm::read_task(std::getenv, slurm::is_typed_into_task);
    allows_restarts_ = run().local_size < run().world_size || (task && task->count > 1);
    note_->allow_restarts(allows_restarts_ ? count : 0);
  }

  std::string name_of_job() const {
    try {
      return slurm::query_name(*job_, {1s, 2s, 4s, 8s, 16s});
    } catch (const std::exception& error) {
      // An array's variables are nearly always the job's own, and dshost-srun drops those that are
      // not.
      host().debug(error.what());
      return job_->element;
    }
  }

  std::string choose_meeting_host(const slurm::Task& task) const {
    if (const auto given = host().option<std::optional<std::string>>("host")) return *given;
    if (task.index == 0 && task.node != task.first_node) {
      throw dshost::UsageError(
          "the other tasks look for task 0 on " + task.first_node + ", but it is on " + task.node +
          "; use srun --distribution=block, or pass --slurm.host " + task.node);
    }
    return task.first_node;
  }

  void explain_missing_srun() const {
    if (job_->allocated_nodes > 1 || job_->allocated_tasks > 1) {
      const std::string size = job_->allocated_nodes > 1
                                   ? std::to_string(job_->allocated_nodes) + " nodes"
                                   : std::to_string(job_->allocated_tasks) + " tasks";
      host().warn("job " + job_->id + " has " + size + ", but dshost was started without srun, " +
                  "so it runs once, on this node alone; to use them all, write `srun dshost ...`");
    } else {
      host().info(
          "started without srun, so sbatch's --signal does not reach it; if you use that, "
          "write `srun dshost ...`");
    }
  }

  // Returns how soon to ask again, unless that is of no use.
  std::optional<std::chrono::milliseconds> learn_about_job() {
    try {
      adopt(slurm::query_job(*job_));
      return kWatchPause;
    } catch (const slurm::MissingTool& error) {
      const bool knows_limit = adopt_limit_from_variables();
      if (!knows_limit || (requeues_ && !note_)) {
        host().warn((knows_limit ? "job " + job_->id + " cannot be requeued: "
                                 : "the time limit of job " + job_->id +
                                       " is unknown, and it cannot be requeued: ") +
                    error.what() + "; in a container, start it with dshost-srun in place of srun");
      }
      return std::nullopt;
    } catch (const std::exception& error) {
      adopt_limit_from_variables();
      host().warn("cannot ask SLURM about job " + job_->id +
                  ", and will try again: " + error.what());
      return 1s;
    }
  }

  void watch_job(std::chrono::milliseconds first_pause) {
    watch_.emplace(
        [job = *job_](const std::stop_token& stop) { return slurm::query_job(job, stop); },
        first_pause, kWatchPause);
  }

  bool adopt_limit_from_variables() {
    const auto now = std::chrono::floor<std::chrono::seconds>(std::chrono::system_clock::now());
    if (!job_->start || !job_->end || *job_->end <= now) return false;
    host().info(plan_stop({.time_limit = *job_->end - *job_->start,
                           .time_left = *job_->end - now,
                           .asked_at = Clock::now()}));
    return true;
  }

  void adopt(const slurm::JobStatus& status) {
    std::string plan = plan_stop(status);
    if (!host().option<bool>("requeue")) {
      plan += "; requeue is turned off";
    } else if (!status.is_batch) {
      plan += "; requeue is off in an interactive job";
    } else if (!status.allows_requeue) {
      host().warn("SLURM has requeue disabled for job " + job_->id + ", so a stop saves and ends " +
                  "it; submit it with `sbatch --requeue`, or pass --slurm.requeue=false");
    }
    requeues_ = host().option<bool>("requeue") && status.is_batch && status.allows_requeue;
    host().info(plan + (requeues_ ? "; requeue is on" : ""));
    adopted_ = status;
  }

  // Sets the deadline, and describes it.
  std::string plan_stop(const slurm::JobStatus& status) {
    std::string plan = "job " + job_->id;
    if (job_->restarts > 0) plan += ", restart " + std::to_string(job_->restarts);
    deadline_.reset();
    const Seconds margin = choose_margin(status);
    if (margin.count() == 0) return plan;
    const Seconds usable = std::max(*status.time_left - margin, Seconds(0));
    deadline_ = status.asked_at + std::chrono::floor<Clock::duration>(usable);
    return plan + ": stops in " + to_text(usable) + ", " + to_text(margin) +
           " before its time limit";
  }

  // Zero if the run need not watch the clock.
  Seconds choose_margin(const slurm::JobStatus& status) const {
    if (!status.time_limit || !status.time_left) return Seconds(0);
    const Seconds usual = std::min(Seconds(120), Seconds(*status.time_limit) / 4);
    const Seconds given(host().option<std::optional<double>>("margin").value_or(usual.count()));
    if (given < *status.time_limit) return given;
    host().warn("--slurm.margin is not shorter than the job's time limit of " +
                to_text(*status.time_limit) + "; using " + to_text(usual));
    return usual;
  }

  void watch_clock() {
    if (const auto news = watch_ ? watch_->take_news() : std::nullopt) {
      if (!adopted_ || news->time_limit != adopted_->time_limit ||
          news->allows_requeue != adopted_->allows_requeue)
        adopt(*news);
    }
    if (out_of_time_ || !deadline_ || Clock::now() < *deadline_) return;
    out_of_time_ = true;
    host().info("the time limit is near; stopping");
    request(DSH_REQUEST_SUSPEND, DSH_FROM_THIS_RANK);
  }

  bool is_asked() const {
    return out_of_time_ || (signal_ != 0 && run().stop_signal(&run()) == signal_);
  }

  // The checkpoint is committed by now, and no rank exits until this returns: with
  // `srun --kill-on-bad-exit`, the first status 75 would end rank 0 too.
  void on_suspended() {
    // Each node knows only its own signals.
    const int32_t signal = run().stop_signal(&run());
    std::array<double, 3> votes{stopped_by_us_.value_or(is_asked()) ? 1.0 : 0.0,
                                signal != 0 ? 1.0 : 0.0, signal == SIGTERM ? 1.0 : 0.0};
    host().check(run().sum_over_ranks(&run(), votes.data(), votes.size()));
    const auto [asked, signalled, terminated] = votes;
    const bool at_named_step =
        run().command == DSH_FIT &&
        host().setting<std::optional<int64_t>>("stop-at-step") == run().progress->step;
    if (run().rank != 0 || !requeues_) return;

    // The run is safe on disk, so nothing here may turn its stop into a failure.
    try {
      if (at_named_step) {
        if (note_) note_->forbid_requeue();
      } else if (asked > 0 || signalled > 0) {
        requeue(/*is_wanted=*/asked > 0 && terminated == 0 && !is_stuck());
      }
    } catch (const std::exception& error) {
      host().warn("job " + job_->id + " was not requeued: " + error.what() +
                  "\nNothing is lost; to go on, run `scontrol requeue " + job_->id +
                  "`, or submit it again with --run-dir " + host().setting<std::string>("run-dir"));
    }
  }

  // Preemption and scancel send the same signal, so only the controller can tell them apart.
  void requeue(bool is_wanted) const {
    if (note_) {
      if (is_wanted) note_->ask_for_requeue();
      return;
    }
    const slurm::Requeue outcome = slurm::requeue_if_due(*job_, is_wanted, {1s, 2s, 4s, 8s, 16s});
    if (outcome == slurm::Requeue::kDone) {
      host().info("requeued job " + job_->id + " at step " + std::to_string(run().progress->step));
    } else if (outcome == slurm::Requeue::kAlreadyEnding && is_wanted) {
      host().warn("not requeuing job " + job_->id +
                  ": SLURM is already ending it; if that is its time limit, raise --slurm.margin");
    }
  }

  bool is_stuck() const {
    const int64_t step = run().progress->step;
    if (step > first_step_) return false;
    const int64_t attempts =
        slurm::count_idle_attempt(dshost::output_directory(host()), job_->id, step);
    if (attempts <= host().option<int64_t>("idle-requeues")) return false;
    host().warn("not requeuing job " + job_->id + ": it is still at step " + std::to_string(step) +
                " after " + std::to_string(attempts) + (attempts == 1 ? " start" : " starts") +
                "; raise its --time, or shorten --slurm.margin or sbatch's --signal");
    return true;
  }

  std::optional<slurm::Job> job_ = slurm::read_job(std::getenv);
  int signal_ = signal_named(host().option<std::string>("signal"));
  bool requeues_ = host().option<bool>("requeue");
  std::string name_;
  std::string meeting_host_;

  // On rank 0 only.
  std::optional<slurm::SrunNote> note_;
  bool allows_restarts_ = false;
  std::optional<slurm::JobStatus> adopted_;
  std::optional<slurm::JobWatch> watch_;
  std::optional<Clock::time_point> deadline_;

  bool out_of_time_ = false;
  std::optional<bool> stopped_by_us_;  // as it stood when the stop's checkpoint was taken
  int64_t first_step_ = 0;
};

}  // namespace

DSHOST_PLUGIN(Slurm, {
  "name": "slurm", "kind": "callback", "cluster": true, "default-if-env": "SLURM_JOB_ID",
  "help": "Takes the ranks from SLURM; saves and requeues on a signal or before the time limit",
  "options": [
    {"name": "requeue", "type": "bool", "default": true,
     "help": "Requeue a batch job that stops for its time limit, --slurm.signal or preemption"},
    {"name": "signal", "type": "choice", "choices": ["USR1", "USR2", "INT", "none"],
     "default": "USR1",
     "help": "The signal that makes the job save and requeue, as in sbatch's --signal"},
    {"name": "margin", "type": "duration", "min": 0,
     "help": "Stop this long before the time limit; by default 2m, at most a quarter of the limit"},
    {"name": "idle-requeues", "type": "int", "default": 2, "min": 0,
     "help": "Give up after this many requeues in a row in which no step was completed"},
    {"name": "host", "type": "string",
     "help": "The address of the first node, if its SLURM name does not resolve"},
    {"name": "port", "type": "int", "min": 1, "max": 65535,
     "help": "The TCP port on which the ranks connect; by default derived from the job's id"}
  ]
});
