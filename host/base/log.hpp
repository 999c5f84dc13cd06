// Messages: to stderr for the user, and with timestamps to each rank's log file.
#pragma once

#include <dshost/plugin.h>
#include <spdlog/fwd.h>

#include <filesystem>
#include <memory>
#include <string>
#include <string_view>

namespace dshost::host {

// The source of messages that come from no plugin.
inline constexpr const char* kOwnName = "dshost";

// A message of the launcher's, to stderr. Levels are DSH_LOG_*.
void report(int32_t level, std::string_view message);

// Safe on any thread.
class Log {
 public:
  // For the launcher, which has no file.
  Log() = default;
  // For another's program: no file either, and only messages from this level up.
  explicit Log(int32_t console_level) : console_level_(console_level) {}
  Log(const std::filesystem::path& file, int rank, int world_size);

  // To the file, and to stderr if the level and the rank call for it.
  void write(int32_t level, std::string_view source, std::string_view message) const;
  // To the file alone.
  void record(int32_t level, std::string_view source, std::string_view message) const;

 private:
  std::shared_ptr<spdlog::logger> file_;
  std::string rank_tag_;
  int32_t console_level_ = DSH_LOG_INFO;
};

}  // namespace dshost::host
