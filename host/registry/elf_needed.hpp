// The libraries that a shared library asks the loader for, read without loading it.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace dshost::host {

// Its DT_NEEDED entries, in order. A damaged file has none: the loader will complain of it.
std::vector<std::string> needed_libraries(const std::filesystem::path& library);

}  // namespace dshost::host
