#include "host/status/slurm_job.hpp"

#include <dshost/sdk/subprocess.hpp>
#include <sstream>

#include "host/base/text.hpp"

namespace dshost::host::status {
namespace {

constexpr std::chrono::seconds kPatience{3};

std::string ask_squeue(const std::string& id) {
  if (id.find_first_not_of("0123456789_+") != std::string::npos) return "";
  try {
    // A user's SQUEUE_PARTITION or SQUEUE_USERS would hide the job.
    Subprocess squeue(
        {"squeue", "--noheader", "--states=all", "--jobs=" + id, "--format=%u|%T|%L|%N|%r"},
        /*hidden_prefix=*/"SQUEUE_");
    const auto deadline = std::chrono::steady_clock::now() + kPatience;
    const auto status = squeue.wait([&] { return std::chrono::steady_clock::now() >= deadline; });
    return status == 0 ? squeue.output() : "";
  } catch (const std::system_error&) {
    return "";
  }
}

}  // namespace

json ask_about_job(const json& recorded) {
  const std::string id = text_in(recorded, "id");
  if (id.empty()) return nullptr;
  // Each component of a heterogeneous job has a line.
  std::string answer = ask_squeue(id);
  answer = answer.substr(0, answer.find('\n'));
  // Another cluster that shares the file system has its own job of that number.
  const std::string user = text_in(recorded, "user");
  if (!user.empty() && !answer.starts_with(user + "|")) answer.clear();

  json job{{"id", id}};
  std::istringstream fields(answer.substr(answer.find('|') + 1));
  for (const char* name : {"state", "time_left", "nodes", "reason"}) {
    std::string field;
    std::getline(fields, field, '|');
    job[name] = field == "None" ? json() : or_null(field);
  }
  return job;
}

bool stopped_for_time_limit(std::string_view log) {
  const size_t start = log.rfind(" as rank 0 of ");
  return log.find("slurm: the time limit is near", start == log.npos ? 0 : start) != log.npos;
}

}  // namespace dshost::host::status
