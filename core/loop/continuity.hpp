// Whether a run that goes on is still the same run.
#pragma once

#include <map>
#include <nlohmann/json.hpp>
#include <string>

#include "core/loop/context.hpp"
#include "core/loop/data_description.hpp"

namespace dshost {

// "result" holds what decides the outcome, and "rounding" what decides only its last bits. `data`
// is by split.
nlohmann::json describe_conditions(const Context& context,
                                   const std::map<int32_t, DataDescription>& data);

// A resumed run keeps the --init-from that it began with, which need not be given again, the size
// of its steps, and what it knows of data that it does not read this time.
void carry_over(const nlohmann::json& before, nlohmann::json& now);

// The number of ranks whose batches make up a step: those that the run began with.
int32_t step_ranks(const nlohmann::json& conditions);

// Both refuse a change to "result" unless --allow-changes is set. `changes` has a line for each.
void check_result(const Context& context, const nlohmann::json& before, const nlohmann::json& now,
                  const std::string& origin);
void refuse_changes(const Context& context, const std::string& changes, const std::string& origin);
void warn_of_rounding(const Context& context, const nlohmann::json& before,
                      const nlohmann::json& now);

// Whether a position in an epoch means something else now.
bool order_differs(const nlohmann::json& before, const nlohmann::json& now);

// One line for each key of both objects that starts with `prefix` and has changed.
std::string list_changes(const nlohmann::json& before, const nlohmann::json& now,
                         const std::string& prefix = "");

}  // namespace dshost
