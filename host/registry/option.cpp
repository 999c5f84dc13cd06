#include "host/registry/option.hpp"

#include <charconv>
#include <cmath>
#include <utility>

#include "host/base/error.hpp"
#include "host/registry/address.hpp"

namespace dshost::host {
namespace {

namespace fs = std::filesystem;

// Beyond this a double no longer tells neighbouring integers apart.
constexpr double kLargestExactInteger = 0x1p53;

// 1_000 is a thousand, as in Python.
std::string without_grouping(std::string_view text) {
  const auto is_digit = [&](size_t at) {
    return at < text.size() && text[at] >= '0' && text[at] <= '9';
  };
  std::string result;
  for (size_t at = 0; at < text.size(); ++at) {
    if (text[at] != '_' || !is_digit(at - 1) || !is_digit(at + 1)) result += text[at];
  }
  return result;
}

template <class Number>
std::optional<Number> read_whole(std::string_view written) {
  const std::string digits = without_grouping(written);
  std::string_view text = digits;
  if (text.starts_with('+') && !text.starts_with("+-")) text.remove_prefix(1);
  Number number{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc() || end != text.data() + text.size()) return std::nullopt;
  return std::isfinite(static_cast<double>(number)) ? std::optional(number) : std::nullopt;
}

std::optional<int64_t> read_integer(std::string_view text) {
  if (const auto integer = read_whole<int64_t>(text)) return integer;
  // "1.000" is a thousand in much of the world, so a point needs an exponent or a lone zero.
  if (text.find_first_of("eE") == std::string_view::npos && !text.ends_with(".0")) return {};
  const auto real = read_whole<double>(text);
  if (!real || *real != std::trunc(*real) || std::abs(*real) >= kLargestExactInteger) return {};
  return static_cast<int64_t>(*real);
}

// H:MM:SS. Two fields are refused: they are minutes to SLURM and hours to everyone else.
std::optional<double> read_clock(std::string_view text) {
  const size_t first = text.find(':');
  const size_t last = text.rfind(':');
  if (first == last) return std::nullopt;
  const auto hours = read_whole<uint32_t>(text.substr(0, first));
  const auto minutes = read_whole<uint32_t>(text.substr(first + 1, last - first - 1));
  const auto seconds = read_whole<uint32_t>(text.substr(last + 1));
  if (!hours || !minutes || !seconds || *minutes >= 60 || *seconds >= 60) return std::nullopt;
  return *hours * 3600.0 + *minutes * 60.0 + *seconds;
}

std::optional<double> read_duration(std::string_view text) {
  if (const auto seconds = read_whole<double>(text)) return seconds;
  if (text.find(':') != std::string_view::npos) return read_clock(text);
  if (text.empty()) return std::nullopt;
  constexpr std::array<std::pair<char, double>, 4> kUnits{
      {{'d', 86400}, {'h', 3600}, {'m', 60}, {'s', 1}}};
  double total = 0;
  for (const auto& [unit, seconds] : kUnits) {
    const size_t end = text.find(unit);
    if (end == std::string_view::npos) continue;
    const auto count = read_whole<double>(text.substr(0, end));
    if (!count || *count < 0) return std::nullopt;
    total += *count * seconds;
    text.remove_prefix(end + 1);
  }
  return text.empty() && std::isfinite(total) ? std::optional(total) : std::nullopt;
}

std::string shown(const Option& option, std::string_view text) {
  return option.secret || option.type == OptionType::kAddress ? "the value" : quote(text);
}

template <class Number>
Number checked(const Option& option, std::string_view text, std::optional<Number> number,
               const char* expected) {
  if (!number && text.find(',') != std::string_view::npos) {
    const bool is_count = option.type == OptionType::kInt && !option.takes_share;
    throw UsageError(shown(option, text) + " has a comma; write " +
                     (is_count ? "one whole number without separators, as in 2 or 1000"
                               : "a decimal point and no separators, as in 0.5 or 1000"));
  }
  if (!number) throw UsageError(shown(option, text) + " is not " + expected);
  if (option.min && static_cast<double>(*number) < *option.min) {
    throw UsageError(shown(option, text) + " is too small; the minimum is " + to_text(*option.min));
  }
  if (option.max && static_cast<double>(*number) > *option.max) {
    throw UsageError(shown(option, text) + " is too large; the maximum is " + to_text(*option.max));
  }
  return *number;
}

// As in Lightning, 1 is a count and 1.0 is the whole, which is no limit at all.
// An option with a default cannot be unset, so there 1.0 is a count too.
std::optional<Value> read_share(const Option& option, std::string_view text) {
  const auto share = read_whole<int64_t>(text) ? std::nullopt : read_whole<double>(text);
  if (!share || *share <= 0 || *share > 1) return std::nullopt;
  if (*share < 1) return Value(*share);
  return is_set(option.fallback) ? std::nullopt : std::optional(Value());
}

}  // namespace

Value parse_value(const Option& option, std::string_view text, const fs::path& folder) {
  if (text.find('\0') != std::string_view::npos) {
    throw UsageError(shown(option, text) + " holds a zero byte");
  }
  switch (option.type) {
    case OptionType::kInt:
      if (!option.takes_share) {
        return checked(option, text, read_integer(text), "a whole number that fits in 64 bits");
      }
      if (const auto share = read_share(option, text)) return *share;
      return checked(option, text, read_integer(text),
                     "a whole number that fits in 64 bits, or a fraction between 0 and 1");
    case OptionType::kFloat:
      return checked(option, text, read_whole<double>(text), "a finite number");
    case OptionType::kDuration:
      return checked(option, text, read_duration(text),
                     "a duration; write seconds, or as in 90m, 1h30m or 1:30:00");
    case OptionType::kBool:
      if (const auto flag = read_bool(text)) return *flag;
      throw UsageError(shown(option, text) + " is neither true nor false");
    case OptionType::kAddress:
      if (is_remote(text)) {
        refuse_credentials(text, option.credentials);
        break;
      }
      [[fallthrough]];
    case OptionType::kPath:
      if (text.empty()) throw UsageError("the path is empty");
      return absolute_path(text, folder).string();
    case OptionType::kChoice:
      if (contains(option.choices, text)) break;
      throw UsageError(shown(option, text) + " is not one of " + either(option.choices) +
                       (option.secret ? "" : suggest(text, option.choices, "")));
    case OptionType::kString:
      break;
  }
  return std::string(text);
}

std::optional<bool> read_bool(std::string_view text) {
  const std::string word = lower(text);
  if (contains({"true", "yes", "on", "1"}, word)) return true;
  if (contains({"false", "no", "off", "0"}, word)) return false;
  return std::nullopt;
}

std::string to_text(const Value& value) {
  if (const auto* flag = std::get_if<bool>(&value)) return *flag ? "true" : "false";
  if (const auto* integer = std::get_if<int64_t>(&value)) return std::to_string(*integer);
  if (const auto* text = std::get_if<std::string>(&value)) return *text;
  if (const auto* real = std::get_if<double>(&value)) {
    std::array<char, 32> digits{};
    return {digits.data(), std::to_chars(digits.begin(), digits.end(), *real).ptr};
  }
  return "";
}

fs::path absolute_path(const fs::path& path, const fs::path& folder) {
  fs::path result = fs::absolute(folder / path);
  if (std::ranges::count(result, fs::path("..")) > 0) {
    std::error_code error;
    if (fs::path real = fs::weakly_canonical(result, error); !error) result = std::move(real);
  }
  result = result.lexically_normal();
  return result.has_filename() ? result : result.parent_path();
}

}  // namespace dshost::host
