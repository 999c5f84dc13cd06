// The host refuses with the SDK's UsageError (status 2); any other exception is status 1.
#pragma once

#include <cerrno>
#include <dshost/sdk/host.hpp>
#include <string>
#include <system_error>

namespace dshost::host {

inline std::string errno_text() { return std::generic_category().message(errno); }

[[noreturn]] inline void throw_errno(const char* what) {
  throw std::system_error(errno, std::generic_category(), what);
}

// nlohmann_json's message without its "[json.exception...]" tag, and without the text that it last
// read, which may be long, binary or secret.
inline std::string describe_json_error(const std::exception& error) {
  std::string text = error.what();
  text.erase(0, text.find("] ") + 2);
  const size_t quotation = text.find("; last read");
  if (quotation == std::string::npos) return text.substr(0, 200);
  const size_t advice = text.rfind("'; expected");
  return text.substr(0, quotation) + (advice == std::string::npos ? "" : text.substr(advice + 1));
}

}  // namespace dshost::host
