#include "tool.hpp"

#include <dshost/sdk/subprocess.hpp>

namespace slurm {
namespace {

dshost::Subprocess start(const std::vector<std::string>& command) {
  try {
    // A user's SQUEUE_PARTITION or SQUEUE_USERS would hide the job.
    return dshost::Subprocess(command, /*hidden_prefix=*/"SQUEUE_");
  } catch (const std::system_error& error) {
    // A folder on PATH that may not be searched turns the first of these into the second.
    if (error.code() != std::errc::no_such_file_or_directory &&
        error.code() != std::errc::permission_denied)
      throw;
    throw MissingTool(error.what());
  }
}

}  // namespace

std::string run_tool(const std::vector<std::string>& command, std::chrono::milliseconds patience,
                     const std::stop_token& stop) {
  dshost::Subprocess tool = start(command);
  const auto deadline = std::chrono::steady_clock::now() + patience;
  const std::optional<int> status = tool.wait(
      [&] { return stop.stop_requested() || std::chrono::steady_clock::now() >= deadline; });
  if (status == 0) return tool.output();

  std::string message;
  for (const std::string& word : command) message += (message.empty() ? "`" : " ") + word;
  message += status ? "` failed" : "` did not answer";
  for (const std::string& text : {tool.errors(), tool.output()}) {
    if (!text.empty()) message += ": " + text;
  }
  throw std::runtime_error(message);
}

}  // namespace slurm
