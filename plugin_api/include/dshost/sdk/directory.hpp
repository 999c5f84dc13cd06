// Where a plugin writes its files. Needs no LibTorch.
#pragma once

#include <dshost/directory.h>

#include <dshost/sdk/host.hpp>
#include <filesystem>

namespace dshost {

// It leads to this run's directory even after that has been moved; see dshost/directory.h.
inline std::filesystem::path output_directory(const Host& host) {
  return host.service<dsh_directory>(DSH_DIRECTORY).output;
}

}  // namespace dshost
