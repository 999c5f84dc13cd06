// `dshost status RUN`.
#pragma once

#include "host/config/command_line.hpp"

namespace dshost::host::status {

// `program` is the name under which dshost was started.
std::string show_status(const std::string& program, const CommandLine& line);

}  // namespace dshost::host::status
