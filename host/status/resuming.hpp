// How to go on with a run.
#pragma once

#include "host/status/run.hpp"

namespace dshost::host::status {

struct Resuming {
  std::string command;  // for a shell, in any directory; empty if there can be none
  Names notes;          // what else the user must do or know
};

// `program` is the name under which dshost was started.
Resuming how_to_resume(const Run& run, const std::string& program);

}  // namespace dshost::host::status
