// What `logger` and `tensorboard` write beside metrics.jsonl. They cut it back at a start, so it is
// set aside with the history, whether or not they are loaded this time.
#pragma once

#include <filesystem>
#include <vector>

namespace dshost {

// Their names within `run_directory`. What is only called the same, and is the user's, is left out.
std::vector<const char*> find_views(const std::filesystem::path& run_directory);

}  // namespace dshost
