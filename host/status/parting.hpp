// The first step at which the histories of two runs differ.
#pragma once

#include "host/status/history.hpp"

namespace dshost::host::status {

struct Parting {
  // Both count only steps at which the two runs logged something that can be compared.
  std::optional<int64_t> last_equal_step;
  std::optional<int64_t> step;
  std::map<std::string, std::pair<double, double>> values;  // those that differ at `step`
};

// Values must be equal to the last bit. Timings do not count.
Parting find_parting(const InputFile& first, const InputFile& second);

}  // namespace dshost::host::status
