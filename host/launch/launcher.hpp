// fit, validate, test and predict, from the request to the exit status.
#pragma once

#include <functional>
#include <string>

#include "host/base/signals.hpp"
#include "host/config/request.hpp"
#include "host/plan/plan.hpp"

namespace dshost::host {

// `program` is how the user called dshost, for the command that resumes. `amend` may change the
// plan before any rank starts.
int launch(const std::string& program, const Request& request, const StopSignals& signals,
           const std::function<void(Plan&)>& amend = {});

}  // namespace dshost::host
