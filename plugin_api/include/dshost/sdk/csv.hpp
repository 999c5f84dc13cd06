// Text for a CSV file that people will open in a spreadsheet. Needs no LibTorch.
#pragma once

#include <algorithm>
#include <string>
#include <string_view>

namespace dshost {

// Whether a spreadsheet would take the text for a formula, a number or a date. A text that begins
// with an apostrophe gets another, so that a reader can always strip one.
inline bool needs_apostrophe(std::string_view text) {
  if (text.empty()) return false;
  if (static_cast<unsigned char>(text[0]) <= ' ' || text.find_first_of("=+-@'") == 0) return true;
  return text.find_first_of("0123456789") != std::string_view::npos &&
         text.find_first_not_of("0123456789 .,:/%$()eE+-") == std::string_view::npos;
}

// One cell, which stays text.
inline std::string csv_cell(std::string_view text) {
  std::string cell = needs_apostrophe(text) ? "'" : "";
  for (const char c : text) cell.append(c == '"' ? 2 : 1, c);
  // Semicolons count too, since they separate cells where the comma is the decimal mark.
  const bool needs_quotes = text.find_first_of(",;\"\\") != std::string_view::npos ||
                            std::ranges::any_of(text, [](unsigned char c) { return c < ' '; });
  return needs_quotes ? '"' + cell + '"' : cell;
}

}  // namespace dshost
