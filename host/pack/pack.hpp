// `dshost pack`: a trained model as one folder that stands alone.
#pragma once

#include <string>

#include "host/base/text.hpp"

namespace dshost::host {

// `arguments` follow the word `pack`. Returns what to print.
std::string pack_model(const Names& arguments);

std::string pack_help();
Names pack_flag_names();

}  // namespace dshost::host
