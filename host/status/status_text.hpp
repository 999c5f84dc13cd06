// Puts the reports of `dshost status` into words. The text thus says nothing that the JSON lacks.
#pragma once

#include "host/status/input_file.hpp"

namespace dshost::host::status {

std::string status_text(const json& report, const std::string& plot);
std::string search_text(const json& report, const std::string& trial_table);

}  // namespace dshost::host::status
