// Runs another program, without a shell. Needs no LibTorch.
#pragma once

#include <fcntl.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <system_error>
#include <thread>
#include <vector>

namespace dshost {

// The program dies with the thread that started it, even by `kill -9`. It is shielded from the
// signals that stop a run, since that is when it has most to do. Use it on one thread.
class Subprocess {
 public:
  // Variables that begin with `hidden_prefix` stay out of its environment. Throws if it cannot
  // be started.
  explicit Subprocess(std::vector<std::string> command, std::string_view hidden_prefix = {}) {
    Launch launch{.output = output_.descriptor, .errors = errors_.descriptor};
    for (std::string& word : command) launch.arguments.push_back(word.data());
    launch.arguments.push_back(nullptr);
    for (char** variable = environ; *variable != nullptr; ++variable) {
      if (hidden_prefix.empty() || !std::string_view(*variable).starts_with(hidden_prefix)) {
        launch.variables.push_back(*variable);
      }
    }
    launch.variables.push_back(nullptr);

    // As posix_spawn does it, which cannot ask for a signal at the parent's death. A fork would
    // make training copy every page that it then wrote to.
    std::vector<char> stack(kStackBytes);
    sigset_t all;
    sigset_t before;
    ::sigfillset(&all);
    ::pthread_sigmask(SIG_SETMASK, &all, &before);
    pid_ = ::clone(become, stack.data() + stack.size(), CLONE_VM | CLONE_VFORK | SIGCHLD, &launch);
    if (pid_ < 0) launch.error = errno;
    ::pthread_sigmask(SIG_SETMASK, &before, nullptr);
    if (launch.error == 0) return;
    end();
    throw std::system_error(launch.error, std::generic_category(), "cannot run " + command.front());
  }
  Subprocess(const Subprocess&) = delete;
  Subprocess& operator=(const Subprocess&) = delete;
  ~Subprocess() { end(); }

  // Its exit status, or 128 and the signal that ended it. Once `give_up` says so, it is killed and
  // there is none.
  std::optional<int> wait(const std::function<bool()>& give_up) {
    constexpr std::chrono::milliseconds kLongestNap{50};
    for (std::chrono::milliseconds nap{1}; !give_up(); nap = std::min(nap * 2, kLongestNap)) {
      int status = 0;
      const pid_t ended = ::waitpid(pid_, &status, WNOHANG);
      if (ended != 0) pid_ = -1;
      if (ended < 0) throw std::system_error(errno, std::generic_category(), "waitpid");
      if (ended > 0) return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
      std::this_thread::sleep_for(nap);
    }
    end();
    return std::nullopt;
  }

  // What it has printed, without trailing space.
  [[nodiscard]] std::string output() const { return output_.text(); }
  [[nodiscard]] std::string errors() const { return errors_.text(); }

 private:
  static constexpr size_t kStackBytes = 1 << 18;

  // A file in memory. Unlike a pipe it never fills, so nobody has to read while the program runs.
  struct Capture {
    Capture() {
      if (descriptor < 0) throw std::system_error(errno, std::generic_category(), "memfd_create");
    }
    Capture(const Capture&) = delete;
    Capture& operator=(const Capture&) = delete;
    ~Capture() { ::close(descriptor); }

    [[nodiscard]] std::string text() const {
      std::string text(std::max<off_t>(0, ::lseek(descriptor, 0, SEEK_END)), '\0');
      text.resize(std::max<ssize_t>(0, ::pread(descriptor, text.data(), text.size(), 0)));
      text.erase(text.find_last_not_of(" \n") + 1);
      return text;
    }

    int descriptor = ::memfd_create("subprocess", MFD_CLOEXEC);
  };

  struct Launch {
    int output;
    int errors;
    std::vector<char*> arguments;
    std::vector<char*> variables;
    pid_t parent = ::getpid();
    int error = 0;
  };

  // Runs in the child, which shares the parent's memory: system calls only.
  static int become(void* argument) {
    auto& launch = *static_cast<Launch*>(argument);
    ::prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (::getppid() != launch.parent) return 1;
    // Ctrl-C goes to a process group, and a scheduler's signals to every process of the job.
    ::setpgid(0, 0);
    sigset_t stops;
    ::sigemptyset(&stops);
    for (const int signal : {SIGTERM, SIGINT, SIGHUP, SIGUSR1, SIGUSR2})
      ::sigaddset(&stops, signal);
    ::sigprocmask(SIG_SETMASK, &stops, nullptr);
    ::dup2(launch.output, STDOUT_FILENO);
    ::dup2(launch.errors, STDERR_FILENO);
    ::dup2(::open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
    ::execvpe(launch.arguments.front(), launch.arguments.data(), launch.variables.data());
    launch.error = errno;
    return 1;
  }

  void end() {
    if (pid_ <= 0) return;
    ::kill(pid_, SIGKILL);
    ::waitpid(pid_, nullptr, 0);
    pid_ = -1;
  }

  Capture output_;
  Capture errors_;
  pid_t pid_ = -1;
};

}  // namespace dshost
