#include "names.hpp"

#include <xxhash.h>

#include <algorithm>
#include <array>
#include <boost/locale/utf.hpp>
#include <cinttypes>
#include <cstdio>
#include <utility>

namespace dshost::mlflow {
namespace {

using Utf8 = boost::locale::utf::utf_traits<char>;

constexpr size_t kLongestStem = 200;

// MLflow takes what the server's Python calls a letter or a digit, which depends on its version.
// These have always been: Latin, Greek, Cyrillic, Hebrew, Arabic, kana, ideographs and Hangul.
constexpr auto kLetters = std::to_array<std::pair<char32_t, char32_t>>(
    {{'0', '9'},       {'A', 'Z'},       {'a', 'z'},       {0xB2, 0xB3},     {0xB5, 0xB5},
     {0xC0, 0xD6},     {0xD8, 0xF6},     {0xF8, 0x2AF},    {0x386, 0x386},   {0x388, 0x38A},
     {0x38C, 0x38C},   {0x38E, 0x3A1},   {0x3A3, 0x3F5},   {0x400, 0x481},   {0x48A, 0x523},
     {0x5D0, 0x5EA},   {0x621, 0x64A},   {0x1E00, 0x1EFF}, {0x3041, 0x3096}, {0x30A1, 0x30FA},
     {0x30FC, 0x30FC}, {0x4E00, 0x9FA5}, {0xAC00, 0xD7A3}});

std::string replace_refused(std::string_view name, std::string_view signs, char32_t highest) {
  std::string result;
  for (const auto* next = name.begin(); next != name.end();) {
    const auto* const first = next;
    const char32_t code = Utf8::decode(next, name.end());  // above `highest` if it is ill-formed
    const auto holds = [&](auto range) { return code >= range.first && code <= range.second; };
    const bool is_taken = signs.find(*first) != std::string_view::npos ||
                          (code <= highest && std::ranges::any_of(kLetters, holds));
    result += is_taken ? std::string_view(first, next) : "_";
  }
  return result;
}

// Keys may become file names, so each must be a relative path in its shortest form.
std::string normalize_path(std::string_view key) {
  std::string result;
  for (size_t begin = 0; begin <= key.size();) {
    const size_t end = std::min(key.find('/', begin), key.size());
    const std::string_view part = key.substr(begin, end - begin);
    const bool is_odd =
        part.empty() || part == "." || part == ".." || (begin == 0 && part.starts_with(".."));
    result += std::string(begin == 0 ? "" : "/") + (is_odd ? "_" : "") + std::string(part);
    begin = end + 1;
  }
  return result;
}

std::string with_hash(std::string_view stem, std::string_view name) {
  std::array<char, 16> suffix{};
  std::snprintf(suffix.data(), suffix.size(), "-%010" PRIx64,
                XXH3_64bits(name.data(), name.size()) >> 24);
  return std::string(cut_to(stem, kLongestStem)) + suffix.data();
}

}  // namespace

std::string key_for(std::string_view name) {
  std::string key = normalize_path(replace_refused(name, "_-./: ", 0xFFFF));
  return key == name && key.size() <= kLongestKey ? key : with_hash(key, name);
}

std::string folder_for(std::string_view name) {
  std::string folder = replace_refused(name, "_-", 0x7F);
  return folder == name && folder.size() <= kLongestStem ? folder : with_hash(folder, name);
}

std::string_view cut_to(std::string_view text, size_t bytes) {
  if (text.size() <= bytes) return text;
  while (bytes > 0 && Utf8::is_trail(text[bytes])) --bytes;
  return text.substr(0, bytes);
}

}  // namespace dshost::mlflow
