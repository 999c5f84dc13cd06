// Whether a run that goes on is still the same run.
#pragma once

#include <nlohmann/json.hpp>
#include <string>

#include "core/loop/context.hpp"

namespace dshost {

// "result" holds what decides the outcome, and "rounding" what decides only its last bits.
nlohmann::json describe_conditions(const Context& context, int64_t training_samples,
                                   const std::string& data_fingerprint);

// A resumed run keeps the --init-from that it began with, which need not be given again.
void carry_origin(const nlohmann::json& before, nlohmann::json& now);

// Refuses a change to "result" unless --allow-changes is set.
void check_result(const Context& context, const nlohmann::json& before, const nlohmann::json& now,
                  const std::string& origin);
void warn_of_rounding(const Context& context, const nlohmann::json& before,
                      const nlohmann::json& now);

// Whether a position in an epoch means something else now.
bool order_differs(const nlohmann::json& before, const nlohmann::json& now);

// One line for each key of both objects that starts with `prefix` and has changed.
std::string list_changes(const nlohmann::json& before, const nlohmann::json& now,
                         const std::string& prefix = "");

}  // namespace dshost
