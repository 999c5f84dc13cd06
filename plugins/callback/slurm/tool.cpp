#include "tool.hpp"

#include <dshost/sdk/subprocess.hpp>
#include <stdexcept>

namespace slurm {

std::string run_tool(const std::vector<std::string>& command, std::chrono::milliseconds patience) {
  // A user's SQUEUE_PARTITION or SQUEUE_USERS would hide the job.
  dshost::Subprocess tool(command, /*hidden_prefix=*/"SQUEUE_");
  const auto deadline = std::chrono::steady_clock::now() + patience;
  const std::optional<int> status =
      tool.wait([&] { return std::chrono::steady_clock::now() >= deadline; });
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
