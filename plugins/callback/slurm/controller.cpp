#include "controller.hpp"

#include <sstream>
#include <stdexcept>

#include "notation.hpp"
#include "tool.hpp"

namespace slurm {

// Not `scontrol show job`, where a job's name or comment could pass for a field.
JobStatus query_job(const std::string& id) {
  const std::string answer = run_tool({"squeue", "--noheader", "--states=all", "--jobs=" + id,
                                       "--Format=State,BatchFlag,Requeue,TimeLimit,TimeLeft"});
  std::istringstream fields(answer);
  JobStatus status;
  int batch_flag = 0;  // it counts launches
  std::string limit;
  std::string left;
  if (!(fields >> status.state >> batch_flag >> status.allows_requeue >> limit >> left)) {
    throw std::runtime_error("squeue's answer about job " + id + " is '" + answer + "'");
  }
  status.is_batch = batch_flag != 0;
  status.time_limit = parse_time(limit);
  // squeue has no word for a time below zero.
  status.time_left = left == "INVALID" ? std::chrono::seconds(0) : parse_time(left);
  return status;
}

void requeue_job(const std::string& id) { run_tool({"scontrol", "requeue", id}); }

}  // namespace slurm
