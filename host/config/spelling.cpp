#include "host/config/spelling.hpp"

#include <cctype>
#include <cstdlib>
#include <utility>

#include "host/base/error.hpp"

namespace dshost::host {
namespace {

namespace fs = std::filesystem;

// Without its sign and underscores.
std::string magnitude_of(std::string text) {
  std::erase(text, '_');
  return text.erase(0, text.find_first_not_of("+-"));
}

// "12.5" has the shape "99.9".
std::string shape_of(std::string text) {
  std::ranges::replace_if(text, [](unsigned char c) { return std::isdigit(c) != 0; }, '9');
  return text;
}

// YAML 1.1, and so PyYAML, reads 010 as eight; YAML 1.2 reads ten. Both read 007 as seven.
bool has_octal_reading(const std::string& digits) {
  return digits.starts_with('0') && digits.find_first_not_of("01234567") == std::string::npos &&
         digits.find_first_not_of('0') < digits.size() - 1;
}

// Spreadsheets use semicolons where the comma is decimal, and there a point groups thousands.
bool may_group_thousands(const std::string& digits) {
  return !digits.starts_with('0') && contains({"9.999", "99.999", "999.999"}, shape_of(digits));
}

// How a spreadsheet saves a number of twelve digits or more, having dropped the rest.
bool looks_rounded(const std::string& digits) {
  return contains({"9.999E+99", "9.9999E+99", "9.99999E+99"}, shape_of(digits)) &&
         !digits.substr(digits.size() - 2).starts_with('0') && !digits.ends_with("10");
}

}  // namespace

void refuse_ambiguous_number(const Option& option, const Assignment& given) {
  if (!option.is_numeric()) return;
  const std::string digits = magnitude_of(given.text);
  const std::string shown = option.secret ? "the value" : quote(given.text);
  const bool is_cell = given.form == Form::kCell || given.form == Form::kSemicolonCell;
  if (given.form == Form::kPlainYaml && has_octal_reading(digits)) {
    throw UsageError(shown + " is octal in some versions of YAML; leave out the leading zero");
  }
  if (given.form == Form::kSemicolonCell && may_group_thousands(digits)) {
    throw UsageError(shown + " has two readings in a file with semicolons; leave out the point " +
                     "if it groups thousands, or add a 0 at the end if it is decimal");
  }
  if (is_cell && option.type == OptionType::kInt && looks_rounded(digits)) {
    throw UsageError(shown + " looks rounded by a spreadsheet; write every digit");
  }
}

fs::path path_in_file(const std::string& text, const fs::path& folder) {
  fs::path path = text;
  if (text == "~" || text.starts_with("~/")) {
    const char* home = std::getenv("HOME");
    if (home == nullptr || *home == '\0') throw UsageError("~ needs HOME, which is not set");
    path = home + text.substr(1);
  }
  fs::path reached = folder;
  bool is_first = true;
  for (const fs::path& part : path) {
    reached /= part;
    const std::string& name = part.native();
    const bool is_for_a_shell = name.starts_with('$') || name.find("${") != std::string::npos ||
                                (std::exchange(is_first, false) && name.starts_with('~'));
    std::error_code missing;
    if (is_for_a_shell && !fs::exists(reached, missing)) {
      throw UsageError(quote(name) + " is not expanded in a file; write the path out, or give it " +
                       "as a flag");
    }
  }
  return absolute_path(path, folder);
}

}  // namespace dshost::host
