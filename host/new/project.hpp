// `dshost new KIND NAME`.
#pragma once

#include <string>

#include "host/registry.hpp"

namespace dshost::host {

// Makes the folder NAME in the working directory, and returns what to tell the user.
std::string write_project(const Names& operands, const Registry& registry);

}  // namespace dshost::host
