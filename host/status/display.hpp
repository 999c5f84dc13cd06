// Numbers, times and tables for a terminal. No text from a file gets there as a control character.
#pragma once

#include "host/base/text.hpp"
#include "host/status/input_file.hpp"

namespace dshost::host::status {

// With '?' for control characters, and for those that reorder a line.
std::string printable(std::string_view text);

// As shell_quote, but with escapes for what is not printable.
std::string shell_word(std::string_view word);

std::string number(double value);  // to four digits
std::string grouped(int64_t count);
std::string duration(double seconds);
std::string ago(double unix_time);
std::string byte_size(uint64_t bytes);
// A setting's value as it would be typed.
std::string value_text(const json& value);

// Options that are declared secret are never recorded, but a Python model's arguments are.
json unless_secret(const std::string& name, const json& value);

// Columns that are as wide as their cells. It makes the cells printable.
std::string table(const std::vector<Names>& rows, std::string_view indent = "");

// In ASCII, with a line break at its end.
std::string json_text(const json& value);

}  // namespace dshost::host::status
