// A plan in words, for the user.
#pragma once

#include "host/plan/plan.hpp"

namespace dshost::host {

// What --dry-run prints.
std::string describe_plan(const Plan& plan);

// The line's flags as words, without transient and secret options. The latter go to `secrets`.
Names repeatable_flags(const CommandLine& line, const Plan& plan, Names& secrets);

// The command line again, for a shell: with --run-dir, without transient and secret options.
std::string resume_command(const std::string& program, const Request& request, const Plan& plan);

}  // namespace dshost::host
