// Values that a flag would take, but whose writer, in this kind of file, may mean something else.
#pragma once

#include <filesystem>
#include <string>

#include "host/config/layers.hpp"

namespace dshost::host {

// Throws a UsageError that, like parse_value's, does not say where the value came from.
void refuse_ambiguous_number(const Option& option, const Assignment& given);

// No shell has seen a file, so this expands ~, and refuses $VARIABLE unless it is a real name.
std::filesystem::path path_in_file(const std::string& text, const std::filesystem::path& folder);

}  // namespace dshost::host
