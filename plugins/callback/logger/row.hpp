// One line of metrics.jsonl or of media/index.jsonl.
#pragma once

#include <dshost/callback.h>
#include <dshost/media.h>

#include <functional>
#include <optional>
#include <string>
#include <string_view>

namespace dshost::logger {

// Each gives a JSON object and a newline.
std::string format_row(const dsh_progress& progress, const dsh_event& metrics);
std::string format_media_row(const dsh_media_item& item);

// Nothing for a torn line, or for any other text that is no row.
std::optional<int64_t> step_of_row(std::string_view line);

// A metric of a row, or its step or epoch. The number is spelled as in the row, and empty for null.
using VisitField = std::function<void(const std::string& name, std::string_view number)>;
// The fields before a flaw in the row come twice.
void for_each_field(std::string_view row, const VisitField& visit);

}  // namespace dshost::logger
