// The values of `address` options: a URL, an rclone remote, or a path.
#pragma once

#include <string>
#include <string_view>

namespace dshost::host {

// As rclone tells them apart: a colon that comes before any slash, or ends a remote's parameters.
bool is_remote(std::string_view address);

// Settings are recorded and printed, so this throws a UsageError, which does not repeat the
// address, if it may hold a credential. `advice` says how to pass one.
void refuse_credentials(std::string_view address, const std::string& advice);

}  // namespace dshost::host
