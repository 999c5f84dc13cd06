// From the command line of `dshost check` to what its runs need.
#pragma once

#include <filesystem>

#include "host/check/trials.hpp"

namespace dshost::host::check {

// All but the folder. Throws UsageError.
Setup read_setup(const CommandLine& line, const Registry& registry);

// Clears from this process's environment whatever would make the runs part of something else.
void isolate_runs(const Registry& registry, const PluginFile& plugin);

// Where the runs go: the new folder of --keep, or else a temporary one that ends with this.
class Workspace {
 public:
  explicit Workspace(const CommandLine& line);
  Workspace(const Workspace&) = delete;
  Workspace& operator=(const Workspace&) = delete;
  ~Workspace();

  const std::filesystem::path& path() const { return path_; }

 private:
  bool is_kept_;
  std::filesystem::path path_;
};

}  // namespace dshost::host::check
