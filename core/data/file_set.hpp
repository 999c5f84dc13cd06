// The files of one split, as one sequence of bytes.
#pragma once

#include <sys/stat.h>

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace dshost {

// The hash of the first `bytes` bytes. It can be extended later, by another process too.
struct PrefixHash {
  uint64_t bytes = 0;
  uint64_t hash = 0;

  bool operator==(const PrefixHash&) const = default;
};

// What the file system says of the files, hashed. Each part covers the ones above it.
struct FileStamp {
  uint64_t size = 0;      // the sum
  uint64_t modified = 0;  // sizes and times of modification, which a faithful copy keeps
  uint64_t changed = 0;   // times of change, which nothing keeps or sets
  uint64_t inodes = 0;

  bool operator==(const FileStamp&) const = default;
};

// Once the files are added, any thread may use it.
class FileSet {
 public:
  FileSet() = default;
  FileSet(const FileSet&) = delete;
  FileSet& operator=(const FileSet&) = delete;
  ~FileSet();

  // A file that is `held` stays the same one if another takes its name.
  void add(const std::filesystem::path& path, bool held);

  [[nodiscard]] bool empty() const { return files_.empty(); }
  // As it was when the files were added.
  [[nodiscard]] uint64_t size() const { return empty() ? 0 : files_.back().end; }
  [[nodiscard]] FileStamp stamp() const;

  // Adds the next few megabytes. A file that has shrunk gives another hash.
  void extend(PrefixHash& prefix) const;

  // "PATH", or "PATH and 2 more files".
  [[nodiscard]] std::string description() const;

 private:
  struct File {
    std::filesystem::path path;
    int descriptor;  // -1 unless it is held
    struct stat first_status;
    uint64_t end;  // in the sequence
  };

  std::vector<File> files_;
};

}  // namespace dshost
