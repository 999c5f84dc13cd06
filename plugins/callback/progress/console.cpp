#include "console.hpp"

#include <sys/ioctl.h>
#include <unistd.h>

#include <array>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <ctime>
#include <limits>

namespace dshost::progress {
namespace {

constexpr const char* kEraseToEnd = "\033[K";

bool can_redraw() {
  const char* terminal = std::getenv("TERM");
  return isatty(STDERR_FILENO) != 0 && (terminal == nullptr || std::strcmp(terminal, "dumb") != 0);
}

bool locale_is_utf8() {
  for (const char* variable : {"LC_ALL", "LC_CTYPE", "LANG"}) {
    const char* value = std::getenv(variable);
    if (value == nullptr || *value == '\0') continue;
    return strcasestr(value, "utf-8") != nullptr || strcasestr(value, "utf8") != nullptr;
  }
  return false;
}

// Asked each time, to follow a resized window. Writing the last column wraps on some terminals.
size_t usable_width() {
  winsize size{};
  const bool known = ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0;
  return (known ? size.ws_col : 80) - 1;
}

std::string timestamp() {
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  localtime_r(&now, &local);
  std::array<char, 32> text{};
  return {text.data(), std::strftime(text.data(), text.size(), "%F %T ", &local)};
}

// One write, so that other ranks' messages cannot land inside it. A closed stderr is no reason to
// stop training.
void emit(const std::string& text) { std::fwrite(text.data(), 1, text.size(), stderr); }

}  // namespace

Console::Console() : terminal_(can_redraw()), unicode_(locale_is_utf8()) {}

void Console::show(const Status& status) const {
  if (!terminal_) return print({log_line(status)});
  emit('\r' + bar_line(status, usable_width(), unicode_) + kEraseToEnd);
}

void Console::print(const std::vector<std::string>& items) const {
  std::string text = terminal_ ? std::string("\r") + kEraseToEnd : timestamp();
  const size_t width = terminal_ ? usable_width() : std::numeric_limits<size_t>::max();
  for (const auto& line : wrap(items, width)) text += line + '\n';
  emit(text);
}

void Console::clear() const {
  if (terminal_) emit(std::string("\r") + kEraseToEnd);
}

}  // namespace dshost::progress
