#include "host/status/display.hpp"

#include <array>
#include <charconv>
#include <cmath>
#include <dshost/sdk/utf8.hpp>

#include "host/base/host_files.hpp"
#include "host/launch/pulse.hpp"

namespace dshost::host::status {
namespace {

using Utf8 = boost::locale::utf::utf_traits<char>;

// Calls `visit` with each character and its bytes.
template <class Visit>
void for_each_character(std::string_view text, const Visit& visit) {
  const std::string valid = valid_utf8(text);
  for (auto next = valid.begin(); next != valid.end();) {
    const auto start = next;
    const uint32_t character = Utf8::decode_valid(next);
    visit(character, std::string_view(start, next));
  }
}

bool is_control(uint32_t c) {
  return c < ' ' || (c >= 0x7f && c < 0xa0) || (c >= 0x2028 && c <= 0x202e) ||
         (c >= 0x2066 && c <= 0x2069);
}

// wcwidth needs a locale that may not be installed. East Asian characters and emoji count double.
size_t columns(std::string_view text) {
  size_t count = 0;
  for_each_character(
      text, [&](uint32_t c, std::string_view) { count += c >= 0x2e80 && c != 0xfffd ? 2 : 1; });
  return count;
}

std::string formatted(double value, std::chars_format format, int precision) {
  std::array<char, 32> text{};
  return {text.data(), std::to_chars(text.begin(), text.end(), value, format, precision).ptr};
}

}  // namespace

std::string printable(std::string_view text) {
  std::string result;
  for_each_character(
      text, [&](uint32_t c, std::string_view bytes) { result += is_control(c) ? "?" : bytes; });
  return result;
}

std::string shell_word(std::string_view word) {
  if (printable(word) == word) return shell_quote(word);
  std::string result = "$'";
  for (const char c : word) {
    const auto byte = static_cast<unsigned char>(c);
    if (byte >= ' ' && byte < 0x7f && c != '\'' && c != '\\') {
      result += c;
    } else {
      result += '\\';
      for (const unsigned shift : {6U, 3U, 0U})
        result += static_cast<char>('0' + (byte >> shift) % 8);
    }
  }
  return result + "'";
}

std::string number(double value) {
  if (std::isnan(value)) return "nan";
  const bool is_plain_whole = std::abs(value) >= 9999.5 && std::abs(value) < 1e7;
  return is_plain_whole ? formatted(value, std::chars_format::fixed, 0)
                        : formatted(value, std::chars_format::general, 4);
}

std::string grouped(int64_t count) {
  std::string text = std::to_string(count);
  for (auto at = std::ssize(text) - 3; at > (count < 0 ? 1 : 0); at -= 3) text.insert(at, 1, ',');
  return text;
}

std::string duration(double seconds) {
  const int64_t whole = std::llround(std::clamp(seconds, 0.0, 1e15));
  const int64_t minutes = (whole + 30) / 60;
  if (whole < 90) return std::to_string(whole) + " s";
  if (minutes < 60) return std::to_string(minutes) + " min";
  if (minutes / 60 >= 48) return grouped((minutes / 60 + 12) / 24) + " days";
  return std::to_string(minutes / 60) + " h " + std::to_string(minutes % 60) + " min";
}

std::string ago(double unix_time) { return duration(unix_now() - unix_time) + " ago"; }

std::string byte_size(uint64_t bytes) {
  constexpr std::array kUnits{" B", " kB", " MB", " GB", " TB", " PB", " EB"};
  auto size = static_cast<double>(bytes);
  size_t unit = 0;
  for (; size >= 999.5; ++unit) size /= 1000;
  return formatted(size, std::chars_format::general, 3) + kUnits.at(unit);
}

std::string value_text(const json& value) {
  if (value.is_null()) return "none";
  if (value.is_string()) return value;
  if (!value.is_array()) return value.dump();
  Names items;
  for (const json& item : value) items.push_back(value_text(item));
  return items.empty() ? "none" : join(items, ",");
}

json unless_secret(const std::string& name, const json& value) {
  std::string letters = lower(name);
  std::erase_if(letters, [](char c) { return c == '-' || c == '_'; });
  for (const char* end : {"token", "password", "passphrase", "secret", "credentials", "apikey",
                          "accesskey", "secretkey", "privatekey"}) {
    if (value.is_string() && letters.ends_with(end)) return kHiddenSecret;
  }
  return value;
}

std::string table(const std::vector<Names>& rows, std::string_view indent) {
  std::vector<size_t> widths;
  for (const Names& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], columns(row[i]));
  }
  std::string text;
  for (const Names& row : rows) {
    std::string line(indent);
    for (size_t i = 0; i < row.size(); ++i) {
      if (widths[i] > 0)
        line.append(printable(row[i])).append(widths[i] - columns(row[i]) + 2, ' ');
    }
    text += line.erase(line.find_last_not_of(' ') + 1) + "\n";
  }
  return text;
}

std::string json_text(const json& value) {
  return value.dump(2, ' ', /*ensure_ascii=*/true, json::error_handler_t::replace) + "\n";
}

}  // namespace dshost::host::status
