// The files that plugins keep in a run directory, as dshost/directory.h describes them.
#pragma once

#include <dshost/directory.h>

#include <map>
#include <set>
#include <string>

namespace dshost::ckpt {

// All paths are relative to the run directory.
struct DeclaredFiles {
  std::set<std::string> histories;
  std::set<std::string> logs;
  std::set<std::string> outboxes;
  std::map<std::string, std::string> collections;  // their folders, by the path of their index

  // A collection's index is a history too.
  [[nodiscard]] bool is_history(const std::string& path) const;
  [[nodiscard]] bool is_in_a_log(const std::string& path) const;
  [[nodiscard]] bool is_in_a_collection(const std::string& path) const;
};

DeclaredFiles declared_files(const dsh_directory& directory);

}  // namespace dshost::ckpt
