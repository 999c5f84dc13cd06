// Where a plugin writes its files. Needs no LibTorch.
#pragma once

#include <dshost/directory.h>

#include <dshost/sdk/host.hpp>
#include <filesystem>

namespace dshost {

// Where to write files. The path leads to the run directory even after that has been moved, and
// is valid only in this process.
inline std::filesystem::path output_directory(const Host& host) {
  return host.service<dsh_directory>(DSH_DIRECTORY).output;
}

}  // namespace dshost
