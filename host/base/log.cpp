#include "host/base/log.hpp"

#include <spdlog/logger.h>
#include <spdlog/sinks/basic_file_sink.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <vector>

#include "host/base/held_folder.hpp"
#include "host/base/text.hpp"

namespace dshost::host {
namespace {

// An empty message is still a line.
std::vector<std::string_view> lines_of(std::string_view text) {
  return split_lines(text.empty() ? "\n" : text);
}

std::string_view severity(int32_t level) {
  if (level >= DSH_LOG_ERROR) return "error: ";
  return level == DSH_LOG_WARNING ? "warning: " : "";
}

// One write, so that the lines of different ranks do not mix.
void print(std::string_view message) {
  std::string text = name_held_folders(message);
  // A progress bar may be standing on the line.
  if (::isatty(STDERR_FILENO) != 0) text.insert(0, "\r\x1b[K");
  for (std::string_view rest = text; !rest.empty();) {
    const ssize_t written = ::write(STDERR_FILENO, rest.data(), rest.size());
    if (written <= 0) return;
    rest.remove_prefix(static_cast<size_t>(written));
  }
}

}  // namespace

void report(int32_t level, std::string_view message) {
  print(std::string(kOwnName).append(": ").append(severity(level)).append(message).append("\n"));
}

Log::Log(const std::filesystem::path& file, int rank, int world_size)
    : file_(std::make_shared<spdlog::logger>(
          "rank", std::make_shared<spdlog::sinks::basic_file_sink_mt>(file.string()))),
      rank_tag_(world_size > 1 ? "[rank " + std::to_string(rank) + "] " : ""),
      console_level_(rank == 0 ? DSH_LOG_INFO : DSH_LOG_WARNING) {
  file_->set_pattern("%Y-%m-%d %H:%M:%S.%e %l %v");
  file_->set_level(spdlog::level::debug);
  // On a full disk, the writes that matter report it.
  file_->set_error_handler([](const std::string&) {});
  file_->flush_on(spdlog::level::debug);  // the last line before a crash matters most
}

void Log::write(int32_t level, std::string_view source, std::string_view message) const {
  record(level, source, message);
  if (level < console_level_) return;
  std::string text;
  for (const std::string_view line : lines_of(message)) {
    text.append(rank_tag_).append(source).append(": ").append(severity(level));
    text.append(line).append("\n");
  }
  print(text);
}

void Log::record(int32_t level, std::string_view source, std::string_view message) const {
  if (!file_) return;
  constexpr std::array kLevels{spdlog::level::debug, spdlog::level::info, spdlog::level::warn,
                               spdlog::level::err};
  const auto known = static_cast<size_t>(std::clamp<int32_t>(level, DSH_LOG_DEBUG, DSH_LOG_ERROR));
  for (const std::string_view line : lines_of(message)) {
    const std::string entry = std::string(source).append(": ").append(name_held_folders(line));
    file_->log(kLevels[known], spdlog::string_view_t(entry));
  }
}

}  // namespace dshost::host
