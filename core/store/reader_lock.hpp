// Keeps a live run's retention away from a checkpoint that another process reads.
#pragma once

#include <filesystem>
#include <functional>

namespace dshost::store {

// A shared lock on the manifest. It needs no right to write.
class ReaderLock {
 public:
  explicit ReaderLock(const std::filesystem::path& checkpoint);
  ReaderLock(const ReaderLock&) = delete;
  ReaderLock& operator=(const ReaderLock&) = delete;
  ~ReaderLock();

 private:
  int descriptor_;
};

// Runs `action` and returns true, unless the checkpoint has a reader.
bool unless_being_read(const std::filesystem::path& checkpoint,
                       const std::function<void()>& action);

}  // namespace dshost::store
