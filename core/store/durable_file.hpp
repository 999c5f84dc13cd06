// Files that survive a crash.
#pragma once

#include <filesystem>
#include <string_view>

namespace dshost::store {

// Replaces `path` atomically and durably. Throws, naming the file and the cause.
void replace_file(const std::filesystem::path& path, std::string_view contents);

// Flushes a file or a directory to its disk.
void sync_path(const std::filesystem::path& path);

}  // namespace dshost::store
