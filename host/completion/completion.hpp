// `dshost complete WORD...`, for a shell's completion. It reads manifests and runs no plugin.
#pragma once

#include "host/base/text.hpp"

namespace dshost::host {

// What the last of `words`, which follow `dshost` and end with the one being typed, may become.
// Sorted. Empty if the line makes no sense, or if a file's name belongs there.
Names completions(const Names& words);

}  // namespace dshost::host
