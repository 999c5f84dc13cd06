#include "host/status/liveness.hpp"

#include <cmath>
#include <csignal>
#include <fstream>
#include <sstream>
#include <thread>

#include "host/base/text.hpp"
#include "host/launch/run_lock.hpp"
#include "host/status/input_file.hpp"

namespace dshost::host::status {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kLongestLock = 4096;
constexpr auto kWatch = 2 * RunLock::kRenewal + std::chrono::seconds(1);
constexpr std::chrono::milliseconds kLookInterval{200};

// The kernel's letter for it, or 0 if there is no such process.
char state_of_process(pid_t pid) {
  if (::kill(pid, 0) != 0 && errno == ESRCH) return 0;
  std::string stat;
  std::getline(std::ifstream("/proc/" + std::to_string(pid) + "/stat"), stat);
  const size_t name_end = stat.rfind(") ");
  return name_end == std::string::npos ? '?' : stat[name_end + 2];  // a site may hide other users'
}

bool is_fresh(double time) { return std::abs(unix_now() - time) < RunLock::kPatience.count(); }

}  // namespace

LifeProbe::LifeProbe(std::chrono::seconds skew) : skew_(skew) {
  // Such as "3: FLOCK  ADVISORY  WRITE 1234 fe:01:5678 0 EOF".
  std::ifstream table("/proc/locks");
  for (std::string line; std::getline(table, line);) {
    const Names words = split_words(line);
    if (words.size() < 6 || words[1] != "FLOCK") continue;
    int64_t pid = 0;
    uint64_t inode = 0;
    std::istringstream(words[4] + " " + words[5].substr(words[5].rfind(':') + 1)) >> pid >> inode;
    flocks_.emplace(pid, inode);
  }
}

Liveness LifeProbe::glance(const fs::path& directory) const {
  const InputFile file(directory / kLockFile);
  Liveness found{.renewed_at = file.changed_at(), .text = file.read(0, kLongestLock)};
  const LockText lock(found.text);
  found.holder = lock.holder;
  if (lock.pid == 0) return found;
  found.pulse = Pulse::parse(lock.note);

  const bool is_here = lock.pid_is_ours_to_see();
  const char state = is_here ? state_of_process(lock.pid) : '?';
  // A pid alone proves nothing: it may have been used again, or the directory may be a copy.
  const bool is_proven = is_here && flocks_.contains({lock.pid, file.inode()});
  if (state == 0 || state == 'Z') {
    found.life = Life::kGone;
  } else if (is_proven) {
    found.life = state == 'T' ? Life::kPaused : Life::kAlive;
  } else if (is_fresh(found.renewed_at) || (found.pulse && is_fresh(found.pulse->time))) {
    found.life = Life::kAlive;
  } else {
    found.life = Life::kSilent;
  }
  return found;
}

void LifeProbe::settle(const std::vector<fs::path>& directories,
                       std::vector<Liveness>& glances) const {
  std::vector<size_t> doubtful;
  for (size_t index = 0; index < glances.size(); ++index) {
    const double age = unix_now() - glances[index].renewed_at;
    if (glances[index].life == Life::kSilent && age < static_cast<double>(skew_.count())) {
      doubtful.push_back(index);
    }
  }
  const auto deadline = std::chrono::steady_clock::now() + kWatch;
  while (!doubtful.empty() && std::chrono::steady_clock::now() < deadline) {
    std::this_thread::sleep_for(kLookInterval);
    std::erase_if(doubtful, [&](size_t index) {
      Liveness now = glance(directories[index]);
      if (now.text == glances[index].text) return false;
      if (now.life == Life::kSilent) now.life = Life::kAlive;
      now.renewed_at = unix_now();
      glances[index] = std::move(now);
      return true;
    });
  }
}

std::optional<bool> LifeProbe::sees_search_driver(const fs::path& directory) const {
  const InputFile file(directory / kLockFile);
  const Names holder = split_words(file.read(0, kLongestLock));
  if (holder.size() < 2 || holder.back() != split_words(RunLock::own_name()).back()) {
    return std::nullopt;
  }
  int64_t pid = 0;
  std::istringstream(holder[1]) >> pid;
  return flocks_.contains({pid, file.inode()});
}

}  // namespace dshost::host::status
