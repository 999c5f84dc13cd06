#include "host/launch/run_lock.hpp"

#include <fcntl.h>
#include <sys/file.h>

#include <array>
#include <climits>
#include <csignal>
#include <fstream>
#include <optional>
#include <random>
#include <sstream>
#include <thread>

#include "host/base/error.hpp"
#include "host/base/log.hpp"

// The file's first line names the holder for people. While the lock is held, a second line has the
// holder's kernel, pid namespace, pid, a random number, and the count of its renewals. A third has
// its note. The file is never cut while it is held, so the end of a longer note may follow that.
namespace dshost::host {
namespace {

namespace fs = std::filesystem;

constexpr std::chrono::milliseconds kPause{250};

// Opened anew each time, since only then does NFS ask its server. Nothing if it cannot be read.
std::optional<std::string> read_lock(const fs::path& path) {
  const Descriptor file(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
  std::array<char, 512> text{};
  if (!file || ::read(file.get(), text.data(), text.size() - 1) < 0) return std::nullopt;
  return text.data();
}

std::string holder_in(const std::string& text) {
  return text.empty() ? "another dshost" : text.substr(0, text.find('\n'));
}

struct Process {
  std::string kernel;
  std::string pid_namespace;
  pid_t pid = 0;
};

Process this_process() {
  Process process{.kernel = "unknown", .pid = ::getpid()};
  std::ifstream("/proc/sys/kernel/random/boot_id") >> process.kernel;
  std::error_code absent;
  process.pid_namespace = "[" + fs::read_symlink("/proc/self/ns/pid", absent).string() + "]";
  return process;
}

bool is_surely_dead(const LockText& lock, bool has_flock) {
  if (lock.kernel != this_process().kernel || lock.kernel == "unknown") return false;
  return has_flock || (lock.pid_is_ours_to_see() && ::kill(lock.pid, 0) != 0 && errno == ESRCH);
}

std::string make_signature() {
  const Process self = this_process();
  std::ostringstream text;
  text << RunLock::own_name() << '\n'
       << self.kernel << ' ' << self.pid_namespace << ' ' << self.pid << ' '
       << std::random_device()() << ' ';
  return text.str();
}

}  // namespace

LockText::LockText(const std::string& text) {
  std::istringstream lines(text);
  std::string counts;
  std::getline(lines, holder) >> kernel >> pid_namespace >> pid;
  std::getline(std::getline(lines, counts), note);
  pid = std::max(pid, 0);
}

bool LockText::pid_is_ours_to_see() const {
  const Process self = this_process();
  return kernel == self.kernel && kernel != "unknown" && pid_namespace == self.pid_namespace;
}

std::string RunLock::own_name() {
  std::array<char, HOST_NAME_MAX + 1> host{};
  ::gethostname(host.data(), host.size() - 1);
  return "pid " + std::to_string(::getpid()) + " on " + host.data();
}

RunLock::RunLock(fs::path folder, std::chrono::milliseconds patience)
    : folder_(std::move(folder)),
      file_(::open(path().c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666)),
      signature_(make_signature()) {
  if (!file_) throw_errno("cannot open the lock");
  const bool has_flock = ::flock(file_.get(), LOCK_EX | LOCK_NB) == 0;
  if (!has_flock && errno == EWOULDBLOCK) refuse(read_lock(path()).value_or(""));
  wait_out_holder(has_flock, patience);
  if (::ftruncate(file_.get(), 0) != 0 || !sign()) throw_errno("cannot write the lock");
  if (has_flock) return;
  // Of two runs that start at the same moment, the one that signed last stays.
  std::this_thread::sleep_for(kPause);
  if (const auto text = read_lock(path()); text && !is_ours(*text)) refuse(*text);
}

RunLock::~RunLock() {
  if (!file_ || !is_ours(read_lock(path()).value_or(""))) return;
  // If this fails, the next run has to wait for our silence.
  std::ignore = ::ftruncate(file_.get(), static_cast<off_t>(signature_.find('\n') + 1));
  ::flock(file_.get(), LOCK_UN);  // a child of a guest's process may still have the descriptor
}

bool RunLock::renew(const std::string& note) {
  const std::optional<std::string> text = read_lock(path());
  // A file system that fails for a moment is no reason to end the run.
  if (!text) return errno != ENOENT && errno != ESTALE;
  if (!text->empty() && !is_ours(*text)) {
    throw std::runtime_error("the run directory " + folder_.string() + " has been taken over by " +
                             holder_in(*text) + ", so this run ends");
  }
  sign(note);
  return true;
}

bool RunLock::is_ours(const std::string& text) const { return text.starts_with(signature_); }

void RunLock::refuse(const std::string& text) const {
  throw UsageError("the run directory " + folder_.string() + " is in use by " + holder_in(text) +
                   "; wait for that run, or choose another --run-dir");
}

void RunLock::wait_out_holder(bool has_flock, std::chrono::milliseconds patience) const {
  const std::string first = read_lock(path()).value_or("");
  const LockText lock(first);
  if (lock.pid == 0 || is_surely_dead(lock, has_flock)) return;
  report(DSH_LOG_INFO,
         "waiting to see whether " + holder_in(first) + " still uses " + folder_.string());
  for (auto waited = kPause * 0; waited < patience; waited += kPause) {
    std::this_thread::sleep_for(kPause);
    const std::string now = read_lock(path()).value_or(first);
    if (now == first || now.empty()) continue;
    if (LockText(now).pid != 0) refuse(now);
    return;
  }
}

// Through a descriptor of its own, since closing is what sends the bytes to an NFS server.
bool RunLock::sign(const std::string& note) {
  const std::string text = signature_ + std::to_string(++renewals_) + "\n" + note + "\n";
  const Descriptor file(::open(path().c_str(), O_WRONLY | O_CLOEXEC));
  return file && ::write(file.get(), text.data(), text.size()) == std::ssize(text);
}

}  // namespace dshost::host
