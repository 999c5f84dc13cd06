// The checks of `dshost check`. See verdict.hpp for how each ends.
#pragma once

#include <optional>
#include <string>

#include "host/check/trials.hpp"

namespace dshost::host::check {

// A model's defaults are judged only when a run is planned.
std::optional<std::string> fault_of_defaults(const Trials& trials);

// From the file alone.
std::string check_manifest(Trials& trials);
std::string check_exports(Trials& trials);
std::string check_libtorch(Trials& trials);

// In a process that only loads it.
std::string check_load(Trials& trials);
std::string check_entry(Trials& trials);

// In runs.
std::string check_create(Trials& trials);
std::string check_interfaces(Trials& trials);
std::string check_lifecycle(Trials& trials);
std::string check_repeat(Trials& trials);
std::string check_state(Trials& trials);
std::string check_resume(Trials& trials);
std::string check_resume_on_ranks(Trials& trials);

// Beside runs of the strategy `single`.
std::string check_agreement(Trials& trials);
std::string check_agreement_on_ranks(Trials& trials);

}  // namespace dshost::host::check
