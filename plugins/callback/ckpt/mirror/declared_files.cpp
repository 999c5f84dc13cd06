#include "declared_files.hpp"

#include <algorithm>
#include <span>

namespace dshost::ckpt {

bool DeclaredFiles::is_history(const std::string& path) const {
  return histories.contains(path) || collections.contains(path);
}

bool DeclaredFiles::is_in_a_log(const std::string& path) const {
  return std::ranges::any_of(logs, [&](const auto& log) { return path.starts_with(log + "/"); });
}

bool DeclaredFiles::is_in_a_collection(const std::string& path) const {
  return std::ranges::any_of(
      collections, [&](const auto& entry) { return path.starts_with(entry.second + "/"); });
}

DeclaredFiles declared_files(const dsh_directory& directory) {
  DeclaredFiles declared;
  for (const dsh_declared_file* file : std::span(directory.files, directory.file_count)) {
    if (file->kind == DSH_FILE_HISTORY) declared.histories.insert(file->path);
    if (file->kind == DSH_FILE_LOG) declared.logs.insert(file->path);
    if (file->kind == DSH_FILE_OUTBOX) declared.outboxes.insert(file->path);
    if (file->kind == DSH_FILE_COLLECTION) declared.collections[file->index] = file->path;
  }
  return declared;
}

}  // namespace dshost::ckpt
