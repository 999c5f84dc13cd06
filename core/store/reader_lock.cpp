#include "core/store/reader_lock.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <memory>

#include "core/store/layout.hpp"

// Where the manifest cannot be opened or locked, both sides go on without: a reader then finds out
// for itself that the checkpoint is damaged or gone.
namespace dshost::store {

ReaderLock::ReaderLock(const std::filesystem::path& checkpoint)
    : descriptor_(::open((checkpoint / kCheckpointManifestFile).c_str(),
                         O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  if (descriptor_ >= 0) TEMP_FAILURE_RETRY(::flock(descriptor_, LOCK_SH));
}

ReaderLock::~ReaderLock() {
  if (descriptor_ >= 0) ::close(descriptor_);
}

bool unless_being_read(const std::filesystem::path& checkpoint,
                       const std::function<void()>& action) {
  // NFS grants an exclusive lock only on a file that is open for writing.
  const std::unique_ptr<std::FILE, int (*)(std::FILE*)> manifest(
      std::fopen((checkpoint / kCheckpointManifestFile).c_str(), "r+e"), std::fclose);
  if (manifest && ::flock(::fileno(manifest.get()), LOCK_EX | LOCK_NB) != 0 &&
      errno == EWOULDBLOCK) {
    return false;
  }
  action();
  return true;
}

}  // namespace dshost::store
