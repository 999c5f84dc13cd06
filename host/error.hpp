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

}  // namespace dshost::host
