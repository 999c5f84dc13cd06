#include "host/status/slurm_job.hpp"

#include <dshost/sdk/subprocess.hpp>
#include <regex>
#include <set>
#include <sstream>

#include "host/base/log.hpp"
#include "host/base/text.hpp"

namespace dshost::host::status {
namespace {

// One that squeue cannot read would cost the answers for all the others.
bool is_job_id(const std::string& id) {
  static const std::regex kId(R"([1-9]\d{0,9}([_+]\d{1,9})?)");
  return std::regex_match(id, kId);
}

std::string ask_squeue(const Names& ids, std::chrono::milliseconds patience) {
  if (ids.empty()) return "";
  try {
    // A user's SQUEUE_PARTITION or SQUEUE_USERS would hide the jobs.
    Subprocess squeue({"squeue", "--noheader", "--states=all", "--array",
                       "--jobs=" + join(ids, ","), "--format=%i|%A|%u|%T|%L|%N|%r"},
                      /*hidden_prefix=*/"SQUEUE_");
    const auto deadline = std::chrono::steady_clock::now() + patience;
    const auto status = squeue.wait([&] { return std::chrono::steady_clock::now() >= deadline; });
    if (!status) {
      report(DSH_LOG_WARNING, "squeue did not answer in time, so a queued run may show as ended");
    }
    return status == 0 ? squeue.output() : "";
  } catch (const std::system_error&) {
    return "";
  }
}

// An array's element, or a heterogeneous job's component, goes by a name and by a number.
std::map<std::string, json> by_id(const std::string& answer) {
  std::map<std::string, json> jobs;
  for (const std::string_view line : split_lines(answer)) {
    std::istringstream fields{std::string(line)};
    json job;
    for (const char* key : {"name", "number", "user", "state", "time_left", "nodes", "reason"}) {
      std::string field;
      std::getline(fields, field, '|');
      job[key] = field == "None" ? json() : or_null(field);
    }
    for (const char* key : {"name", "number"}) jobs.emplace(text_in(job, key), job);
  }
  return jobs;
}

}  // namespace

std::vector<json> ask_about_jobs(const std::vector<json>& recorded,
                                 std::chrono::milliseconds patience) {
  std::set<std::string> ids;
  for (const json& job : recorded) {
    if (is_job_id(text_in(job, "id"))) ids.insert(text_in(job, "id"));
  }
  std::map<std::string, json> known = by_id(ask_squeue({ids.begin(), ids.end()}, patience));

  std::vector<json> answers;
  for (const json& job : recorded) {
    json& answer = answers.emplace_back();
    const std::string id = text_in(job, "id");
    if (id.empty()) continue;
    // Another cluster that shares the file system has its own job of that number.
    const bool is_same_job = contains({"", text_in(known[id], "user")}, text_in(job, "user"));
    answer["id"] = id;
    for (const char* key : {"state", "time_left", "nodes", "reason"}) {
      answer[key] = is_same_job ? member(known[id], key) : json();
    }
  }
  return answers;
}

bool is_queued(const json& job) {
  const std::string state = text_in(job, "state");
  return state == "PENDING" || state == "CONFIGURING" || state.starts_with("REQUEUE");
}

bool stopped_for_time_limit(std::string_view log) {
  const size_t start = log.rfind(" as rank 0 of ");
  return log.find("slurm: the time limit is near", start == log.npos ? 0 : start) != log.npos;
}

}  // namespace dshost::host::status
