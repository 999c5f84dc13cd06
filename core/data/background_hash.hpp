// Hashes large data while training goes on, on a quarter of a core.
#pragma once

#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "core/data/file_set.hpp"

namespace dshost {

class BackgroundHash {
 public:
  BackgroundHash(const FileSet& files, PrefixHash start)
      : reached_(start),
        thread_([this, &files](const std::stop_token& stop) { run(files, stop); }) {}

  [[nodiscard]] PrefixHash reached() const {
    const std::scoped_lock lock(mutex_);
    return reached_;
  }

 private:
  static constexpr int kRestPerWork = 3;

  void run(const FileSet& files, const std::stop_token& stop) {
    for (PrefixHash prefix = reached(); prefix.bytes < files.size() && !stop.stop_requested();) {
      const auto start = std::chrono::steady_clock::now();
      try {
        files.extend(prefix);
      } catch (const std::exception&) {
        return;  // the next part of the run tries again
      }
      std::unique_lock lock(mutex_);
      reached_ = prefix;
      stopped_.wait_for(lock, stop, (std::chrono::steady_clock::now() - start) * kRestPerWork,
                        [] { return false; });
    }
  }

  mutable std::mutex mutex_;
  std::condition_variable_any stopped_;
  PrefixHash reached_;
  std::jthread thread_;
};

}  // namespace dshost
