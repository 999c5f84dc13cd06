#include "controller.hpp"

#include <sstream>
#include <stdexcept>
#include <thread>

#include "notation.hpp"
#include "tool.hpp"

namespace slurm {
namespace {

// `body` is told whether this is the last try.
template <class Body>
auto persist(const Pauses& pauses, const Body& body) {
  for (const std::chrono::milliseconds pause : pauses) {
    try {
      return body(false);
    } catch (const MissingTool&) {
      throw;
    } catch (const std::exception&) {
      std::this_thread::sleep_for(pause);
    }
  }
  return body(true);
}

}  // namespace

// Not `scontrol show job`, where a job's name or comment could pass for a field.
JobStatus query_job(const Job& job, const std::stop_token& stop) {
  JobStatus status{.asked_at = std::chrono::steady_clock::now()};
  // PreemptTime comes last, since SLURM_TIME_FORMAT may put spaces into it.
  const std::string answer = run_tool(
      {"squeue", "--noheader", "--states=all", "--jobs=" + job.id,
       "--Format=JobId,State,BatchFlag,Requeue,ArrayTaskId,TimeLimit,TimeLeft,PreemptTime"},
      kToolPatience, stop);
  // Each component of a heterogeneous job has a line.
  std::istringstream lines(answer);
  for (std::string line; std::getline(lines, line);) {
    std::istringstream fields(line);
    uint32_t number = 0;
    int batch_flag = 0;  // it counts launches
    std::string element;
    std::string limit;
    std::string left;
    std::string preempted_at;
    fields >> number >> status.state >> batch_flag >> status.allows_requeue >> element >> limit >>
        left >> preempted_at;
    if (!fields || number != job.number) continue;
    status.is_batch = batch_flag != 0;
    status.is_preempted = preempted_at != "N/A";
    status.is_in_array = element != "N/A";
    status.time_limit = parse_time(limit);
    // squeue has no word for a time below zero.
    status.time_left = left == "INVALID" ? std::chrono::seconds(0) : parse_time(left);
    return status;
  }
  throw std::runtime_error("squeue's answer about job " + job.id + " is '" + answer + "'");
}

std::string query_name(const Job& job, const Pauses& pauses) {
  if (job.element.empty() || job.element == job.id) return job.id;
  const JobStatus status = persist(pauses, [&](bool /*is_last*/) { return query_job(job); });
  return status.is_in_array ? job.element : job.id;
}

// SLURM would bring even a cancelled job back if it were asked to, so each try looks first.
Requeue requeue_if_due(const Job& job, bool is_wanted, const Pauses& pauses) {
  return persist(pauses, [&](bool is_last) {
    try {
      const JobStatus status = query_job(job);
      if (!status.is_running()) return Requeue::kAlreadyEnding;
      if (!is_wanted && !status.is_preempted) return Requeue::kNotDue;
    } catch (const std::exception&) {
      if (!is_wanted || !is_last) throw;  // else scontrol may yet get through
    }
    run_tool({"scontrol", "requeue", job.id});
    return Requeue::kDone;
  });
}

}  // namespace slurm
