// A typed option, and the strict reading of its value from text.
#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <variant>

#include "host/base/text.hpp"

namespace dshost::host {

enum class OptionType : uint8_t {
  kInt,
  kFloat,
  kBool,
  kString,
  kPath,
  kDuration,
  kChoice,
  kAddress
};
inline constexpr std::array<std::string_view, 8> kOptionTypeNames{
    "int", "float", "bool", "string", "path", "duration", "choice", "address"};

// std::monostate is "unset". Durations are seconds.
using Value = std::variant<std::monostate, bool, int64_t, double, std::string>;

inline bool is_set(const Value& value) { return value.index() != 0; }

struct Option {
  std::string name;
  OptionType type = OptionType::kString;
  std::string help;
  Value fallback;
  std::optional<double> min;
  std::optional<double> max;
  Names choices;
  bool required = false;
  bool alters_result = false;
  bool transient = false;
  bool secret = false;
  bool per_node = false;     // the nodes of one job may differ in it
  bool takes_share = false;  // an int that may also be a part of the whole, such as 0.25
  bool core_step = false;    // it is for the core's own step, so a routine gets no default for it
  bool packed = false;       // a path that the model needs to be built, so `dshost pack` copies it
  std::string credentials;   // how to pass the ones that an address may not hold

  bool is_numeric() const {
    return type == OptionType::kInt || type == OptionType::kFloat || type == OptionType::kDuration;
  }
  // Whether the word `none` unsets it.
  bool takes_none() const {
    return is_numeric() || type == OptionType::kPath || type == OptionType::kAddress;
  }
};

enum class Form : uint8_t {
  kText,
  kNull,  // null, or an empty cell
  kBare,  // a flag with no value
  // Text too, in places where some numbers have a second reading.
  kPlainYaml,
  kCell,
  kSemicolonCell
};

// A value as it was written, before its option reads it.
struct Assignment {
  std::string key;
  std::string text;
  Form form = Form::kText;

  // Null, or a word that unsets the options that take one.
  bool is_none() const { return form == Form::kNull || contains({"none", "null"}, lower(text)); }
  bool operator==(const Assignment&) const = default;
};

// Throws a UsageError that says what is wrong with the text, but not where it came from. A relative
// path starts at `folder`, or at the working directory if that is empty.
Value parse_value(const Option& option, std::string_view text,
                  const std::filesystem::path& folder = {});

// true, yes, on or 1, or their opposites, in any case.
std::optional<bool> read_bool(std::string_view text);

// Text that parse_value reads back exactly; empty if unset.
std::string to_text(const Value& value);

// Symbolic links are kept, except where ".." makes them matter.
std::filesystem::path absolute_path(const std::filesystem::path& path,
                                    const std::filesystem::path& folder = {});

}  // namespace dshost::host
