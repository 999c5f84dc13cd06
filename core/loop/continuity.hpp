// Whether a run that goes on is still the same run.
#pragma once

#include <nlohmann/json.hpp>
#include <string>

#include "core/loop/context.hpp"

namespace dshost {

// "result" holds what decides the outcome, and "rounding" what decides only its last bits.
nlohmann::json describe_conditions(const Context& context, int64_t training_samples);

// Refuses a change to "result" unless --allow-changes is set, and warns of any other.
void check_continuity(const Context& context, const nlohmann::json& before,
                      const nlohmann::json& now, const std::string& origin);

// One line for each key of both objects that starts with `prefix` and has changed.
std::string list_changes(const nlohmann::json& before, const nlohmann::json& now,
                         const std::string& prefix = "");

}  // namespace dshost
