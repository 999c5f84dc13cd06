// A file of checksummed records, which holds back what the disk will not take.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <system_error>

namespace dshost::tensorboard {

class EventFile {
 public:
  // The file, and its folder, are made by the first flush.
  explicit EventFile(std::filesystem::path path) : path_(std::move(path)) {}
  EventFile(const EventFile&) = delete;
  EventFile& operator=(const EventFile&) = delete;
  ~EventFile();

  void add(std::string_view event);
  // After a failure the next call goes on from the very byte, so readers never see a broken record.
  std::error_code flush();

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  [[nodiscard]] uint64_t bytes_written() const { return written_; }
  [[nodiscard]] uint64_t bytes_held() const { return held_.size(); }

 private:
  std::filesystem::path path_;
  int descriptor_ = -1;
  uint64_t written_ = 0;
  std::string held_;
};

// The length of the file's sound records, up to the first of a later step.
uint64_t length_through_step(const std::filesystem::path& path, int64_t step);

}  // namespace dshost::tensorboard
