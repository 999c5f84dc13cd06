// `dshost new KIND NAME`.
#pragma once

#include <string>

#include "host/registry/registry.hpp"

namespace dshost::host {

inline Names template_kinds() {
  return {"callback", "cpp-callback", "model", "classifier", "strategy"};
}

// Makes the folder NAME in the working directory, and returns what to tell the user.
std::string write_project(const Names& operands, const Registry& registry);

}  // namespace dshost::host
