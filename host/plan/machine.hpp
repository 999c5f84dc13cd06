// What this process has to run on.
#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string>

namespace dshost::host {

// Like getenv.
using Environment = std::function<const char*(const char*)>;

struct Machine {
  int cores = 1;
  // A function, because asking the driver can take seconds and most runs on the CPU need not.
  std::function<int()> count_gpus = [] { return 0; };

  // Cores are those of the affinity mask. GPUs are counted once, on first use.
  static Machine probe();
};

// What shows, without CUDA's driver, that this process was meant to have a GPU. `root` holds /dev
// and /proc.
std::optional<std::string> find_sign_of_gpus(const Environment& environment,
                                             const std::filesystem::path& root);

}  // namespace dshost::host
