// Names the files that a split is read from, so that a change to them is noticed. Needs no
// LibTorch.
#pragma once

#include <dshost/data_files.h>

#include <dshost/sdk/host.hpp>
#include <filesystem>

namespace dshost {

// Call it from `open` for each file of the split, in the same order on every rank, so that a change
// to the data is noticed. Pass 0 as `flags` for a file that is opened anew for each batch.
inline void add_data_file(const Host& host, const std::filesystem::path& path,
                          uint32_t flags = DSH_FILE_OPENED_ONCE) {
  const auto& files = host.service<dsh_data_files>(DSH_DATA_FILES);
  host.check(files.add(&files, path.c_str(), flags));
}

}  // namespace dshost
