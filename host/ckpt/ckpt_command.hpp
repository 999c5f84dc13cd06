// `dshost ckpt inspect|verify|diff|export`.
#pragma once

#include <ostream>
#include <string>
#include <vector>

namespace dshost::host {

// `arguments` are those after "ckpt". Returns the exit status. Throws UsageError for bad arguments
// and other exceptions for failures.
int run_ckpt_command(const std::vector<std::string>& arguments, std::ostream& out);

}  // namespace dshost::host
