#pragma once

#include <string>
#include <string_view>

namespace dshost {

// LibTorch's errors carry a backtrace, which belongs in a log and not in a message.
inline std::string without_backtrace(std::string_view message) {
  return std::string(message.substr(0, message.find("\nException raised from ")));
}

}  // namespace dshost
