#include "tool.hpp"

#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <optional>
#include <stdexcept>
#include <string_view>
#include <system_error>
#include <thread>

namespace slurm {
namespace {

// A file in memory. Unlike a pipe it never fills, so nobody has to read while the tool runs.
class Capture {
 public:
  Capture() : descriptor_(::memfd_create("slurm-tool", MFD_CLOEXEC)) {
    if (descriptor_ < 0) throw std::system_error(errno, std::generic_category(), "memfd_create");
  }
  Capture(const Capture&) = delete;
  Capture& operator=(const Capture&) = delete;
  ~Capture() { ::close(descriptor_); }

  int descriptor() const { return descriptor_; }

  std::string text() const {
    constexpr size_t kMostBytes = 1 << 16;
    std::string text(kMostBytes, '\0');
    text.resize(std::max<ssize_t>(0, ::pread(descriptor_, text.data(), text.size(), 0)));
    text.erase(text.find_last_not_of(" \n") + 1);
    return text;
  }

 private:
  int descriptor_;
};

// A user's SQUEUE_PARTITION or SQUEUE_USERS would hide the job.
std::vector<char*> tool_environment() {
  std::vector<char*> variables;
  for (char** variable = environ; *variable != nullptr; ++variable) {
    if (!std::string_view(*variable).starts_with("SQUEUE_")) variables.push_back(*variable);
  }
  variables.push_back(nullptr);
  return variables;
}

pid_t spawn(std::vector<std::string>& command, const Capture& output, const Capture& errors) {
  std::vector<char*> arguments;
  arguments.reserve(command.size() + 1);
  for (std::string& word : command) arguments.push_back(word.data());
  arguments.push_back(nullptr);
  const std::vector<char*> variables = tool_environment();

  posix_spawn_file_actions_t actions;
  ::posix_spawn_file_actions_init(&actions);
  ::posix_spawn_file_actions_adddup2(&actions, output.descriptor(), STDOUT_FILENO);
  ::posix_spawn_file_actions_adddup2(&actions, errors.descriptor(), STDERR_FILENO);

  // SLURM signals every process of a job, and so answers a requeue with a TERM to scontrol itself.
  sigset_t blocked;
  ::sigemptyset(&blocked);
  for (const int signal : {SIGTERM, SIGINT, SIGUSR1, SIGUSR2}) ::sigaddset(&blocked, signal);
  posix_spawnattr_t attributes;
  ::posix_spawnattr_init(&attributes);
  ::posix_spawnattr_setsigmask(&attributes, &blocked);
  ::posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK);

  pid_t pid = 0;
  const int error =
      ::posix_spawnp(&pid, arguments[0], &actions, &attributes, arguments.data(), variables.data());
  ::posix_spawnattr_destroy(&attributes);
  ::posix_spawn_file_actions_destroy(&actions);
  if (error != 0) {
    throw std::system_error(error, std::generic_category(), "cannot run " + command.front());
  }
  return pid;
}

// Its wait status, or nothing if it had to be killed.
std::optional<int> wait_for(pid_t pid, std::chrono::milliseconds patience) {
  const auto deadline = std::chrono::steady_clock::now() + patience;
  do {
    int status = 0;
    const pid_t ended = ::waitpid(pid, &status, WNOHANG);
    if (ended == pid) return status;
    if (ended < 0) throw std::system_error(errno, std::generic_category(), "waitpid");
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  } while (std::chrono::steady_clock::now() < deadline);
  ::kill(pid, SIGKILL);
  ::waitpid(pid, nullptr, 0);
  return std::nullopt;
}

}  // namespace

std::string run_tool(std::vector<std::string> command, std::chrono::milliseconds patience) {
  const Capture output;
  const Capture errors;
  const std::optional<int> status = wait_for(spawn(command, output, errors), patience);
  if (status == 0) return output.text();

  std::string message;
  for (const std::string& word : command) message += (message.empty() ? "`" : " ") + word;
  message += status ? "` failed" : "` did not answer";
  for (const std::string& text : {errors.text(), output.text()}) {
    if (!text.empty()) message += ": " + text;
  }
  throw std::runtime_error(message);
}

}  // namespace slurm
