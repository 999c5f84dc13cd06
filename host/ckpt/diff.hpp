// `dshost ckpt diff`.
#pragma once

#include <ostream>

#include "core/store/checkpoint.hpp"

namespace dshost::host {

// Prints a line for each difference, and returns how many there are. The run's id and directory,
// the reasons for saving and the metrics, which hold timings, are not compared.
int64_t print_differences(const store::Checkpoint& first, const store::Checkpoint& second,
                          std::ostream& out);

}  // namespace dshost::host
