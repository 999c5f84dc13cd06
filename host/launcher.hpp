// fit, validate, test and predict, from the request to the exit status.
#pragma once

#include <string>

#include "host/request.hpp"
#include "host/signals.hpp"

namespace dshost::host {

// `program` is how the user called dshost, for the command that resumes.
int launch(const std::string& program, const Request& request, const StopSignals& signals);

}  // namespace dshost::host
