// Files that survive a crash.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <span>
#include <string>
#include <string_view>

#include "core/store/checksum.hpp"

namespace dshost::store {

struct FileReceipt {
  std::string name;  // relative to the checkpoint
  uint64_t size = 0;
  std::string checksum;
};

// A new file, checksummed as it is written. Its methods throw, naming the file and the cause.
class OutputFile {
 public:
  explicit OutputFile(std::filesystem::path path);
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;
  ~OutputFile();

  void write(std::span<const std::byte> bytes);
  void write(std::string_view text) { write(std::as_bytes(std::span(text))); }

  // Syncs and closes it.
  FileReceipt finish();

 private:
  std::filesystem::path path_;
  Checksum checksum_;
  uint64_t size_ = 0;
  int descriptor_;
};

// Writes and syncs `path` in place.
FileReceipt write_file(const std::filesystem::path& path, std::string_view contents);

// Writes and syncs a copy. It sets no permissions, since a mounted bucket would refuse that.
void copy_contents(const std::filesystem::path& from, const std::filesystem::path& to);

// Reads a whole file. Unlike a memory map, it reports a failing disk by an exception.
std::string checksum_file(const std::filesystem::path& path);

// Has `write` make and sync a temporary file, which then takes the place of `path`.
void replace_through(const std::filesystem::path& path,
                     const std::function<void(const std::filesystem::path&)>& write);

// Replaces `path` atomically and durably. Throws, naming the file and the cause.
void replace_file(const std::filesystem::path& path, std::string_view contents);

// Flushes a file or a directory to its disk.
void sync_path(const std::filesystem::path& path);

// Renames without syncing. Throws, naming both paths and the cause.
void move_path(const std::filesystem::path& from, const std::filesystem::path& to);

// Makes a directory and any missing parents, durably. Several processes may race to do so.
void make_directories(const std::filesystem::path& path);

}  // namespace dshost::store
