#include "host/watch/effort.hpp"

#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <sstream>

#include "host/base/text.hpp"

namespace dshost::host {
namespace {

namespace fs = std::filesystem;

// Empty if the process has ended, or the kernel has no such file.
std::string read(const fs::path& file) {
  std::ifstream in(file);
  std::string text;
  std::getline(in, text, '\0');
  return text;
}

// The fields from the state on. The name before them may hold spaces.
Names read_stat(const fs::path& folder) {
  const std::string text = read(folder / "stat");
  return split_words(text.substr(text.rfind(')') + 1));
}

bool is_held(const fs::path& thread) {
  const Names stat = read_stat(thread);
  if (stat.empty()) return false;
  // A wait for a FUSE file system looks like any other sleep.
  return stat[0] == "D" || stat[0] == "t" || read(thread / "wchan") == "request_wait_answer";
}

// By a pager, or Ctrl-S. A rank has its launcher's output.
bool is_blocked(int output) {
  pollfd stream{.fd = output, .events = POLLOUT};
  return (::fcntl(output, F_GETFL) & O_ACCMODE) != O_RDONLY && ::poll(&stream, 1, 0) == 0;
}

// The kernel adds the totals of children that have ended to their parent's.
void add_totals(const fs::path& process, Effort& effort) {
  constexpr size_t kFirstTime = 11;  // utime, stime, cutime and cstime
  const Names stat = read_stat(process);
  for (size_t field = kFirstTime; field < std::min(kFirstTime + 4, stat.size()); ++field) {
    const double seconds = std::stod(stat[field]) / static_cast<double>(::sysconf(_SC_CLK_TCK));
    effort.processor_time += std::chrono::duration<double>(seconds);
  }
  std::istringstream io(read(process / "io"));
  int64_t count = 0;
  for (std::string name; io >> name >> count;) {
    // read_bytes alone sees mapped files.
    if (name == "rchar:" || name == "wchar:" || name == "read_bytes:") effort.bytes += count;
  }
}

}  // namespace

Effort measure_effort(pid_t process) {
  const fs::path proc = "/proc";
  Names family{std::to_string(process)};
  Effort effort{.is_held = is_blocked(STDOUT_FILENO) || is_blocked(STDERR_FILENO),
                .sleeps = read(proc / family[0] / "wchan").ends_with("nanosleep")};
  for (size_t member = 0; member < family.size(); ++member) {
    const fs::path folder = proc / family[member];
    add_totals(folder, effort);
    std::error_code ended;
    for (fs::directory_iterator thread(folder / "task", ended); thread != end(thread);
         thread.increment(ended)) {
      effort.is_held |= is_held(thread->path());
      for (const std::string& child : split_words(read(thread->path() / "children"))) {
        family.push_back(child);
      }
    }
  }
  return effort;
}

}  // namespace dshost::host
