#include "host/base/text.hpp"

#include <xxhash.h>

#include <array>
#include <cctype>
#include <iterator>
#include <numeric>
#include <sstream>
#include <utility>

namespace dshost::host {
namespace {

constexpr size_t kLongestQuote = 200;
constexpr size_t kMostSuggestions = 3;

// Insertions, deletions, substitutions and swaps of neighbours.
size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<size_t> before(b.size() + 1);
  std::vector<size_t> above(b.size() + 1);
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (size_t i = 1; i <= a.size(); ++i) {
    before.swap(above);
    above.swap(row);
    row[0] = i;
    for (size_t j = 1; j <= b.size(); ++j) {
      const size_t substitution = above[j - 1] + (a[i - 1] == b[j - 1] ? 0 : 1);
      row[j] = std::min({above[j] + 1, row[j - 1] + 1, substitution});
      if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1]) {
        row[j] = std::min(row[j], before[j - 2] + 1);
      }
    }
  }
  return row.back();
}

std::string folded(std::string_view text) {
  return lower(canonical(text.substr(0, kLongestQuote)));
}

// They come with text that was copied from a web page, and would make a message a riddle.
std::string with_visible_spaces(std::string text) {
  constexpr std::array<std::pair<std::string_view, std::string_view>, 4> kSpaces{
      {{"\u00a0", "\\u00a0"}, {"\u200b", "\\u200b"}, {"\u202f", "\\u202f"}, {"\ufeff", "\\ufeff"}}};
  for (const auto& [space, name] : kSpaces) {
    for (size_t at = text.find(space); at != std::string::npos; at = text.find(space, at)) {
      text.replace(at, space.size(), name);
    }
  }
  return text;
}

// An abbreviation, or a name without its scope or under the wrong one: lr, model.lr for optim.lr.
bool is_part_of(const std::string& typed, const std::string& candidate) {
  const std::string last = typed.substr(typed.rfind('.') + 1);
  return (typed.size() >= 3 && candidate.find(typed) != std::string::npos) || candidate == last ||
         candidate.ends_with("." + last);
}

}  // namespace

std::string quote(std::string_view text) {
  constexpr std::string_view kHex = "0123456789abcdef";
  std::string result = "'";
  for (const char c : text.substr(0, kLongestQuote)) {
    const auto byte = static_cast<unsigned char>(c);
    if (std::iscntrl(byte) != 0) {
      result += {'\\', 'x', kHex[byte / 16], kHex[byte % 16]};
    } else {
      result += c;
    }
  }
  return with_visible_spaces(std::move(result)) + (text.size() > kLongestQuote ? "...'" : "'");
}

std::string shell_quote(std::string_view word) {
  const auto is_plain = [](char c) {
    return std::isalnum(static_cast<unsigned char>(c)) != 0 ||
           std::string_view("_-+=.,/:@%").find(c) != std::string_view::npos;
  };
  if (!word.empty() && std::ranges::all_of(word, is_plain)) return std::string(word);
  std::string result = "'";
  for (const char c : word) result += c == '\'' ? std::string("'\\''") : std::string(1, c);
  return result + "'";
}

std::string join(const Names& parts, std::string_view separator) {
  std::string result;
  for (size_t i = 0; i < parts.size(); ++i) result.append(i == 0 ? "" : separator).append(parts[i]);
  return result;
}

std::string either(const Names& parts) {
  if (parts.size() < 2) return join(parts, "");
  return join({parts.begin(), parts.end() - 1}, ", ") + " or " + parts.back();
}

std::string some_of(Names items, std::string_view separator) {
  constexpr size_t kMost = 4;
  if (items.size() > kMost + 1) {
    items[kMost] = "and " + std::to_string(items.size() - kMost) + " more";
    items.resize(kMost + 1);
  }
  return join(items, separator);
}

std::string with_article(std::string_view noun) {
  return std::string(noun.find_first_of("aeiou") == 0 ? "an " : "a ").append(noun);
}

std::string count_of(int count, std::string_view noun) {
  return std::to_string(count).append(" ").append(noun).append(count == 1 ? "" : "s");
}

std::string lower(std::string_view text) {
  std::string result(text);
  for (char& c : result) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return result;
}

std::vector<std::string_view> split_lines(std::string_view text) {
  std::vector<std::string_view> lines;
  while (!text.empty()) {
    lines.push_back(text.substr(0, text.find('\n')));
    text.remove_prefix(std::min(lines.back().size() + 1, text.size()));
  }
  return lines;
}

Names split_words(const std::string& text) {
  std::istringstream in(text);
  return {std::istream_iterator<std::string>(in), {}};
}

std::string hash_text(std::string_view text) {
  return std::to_string(XXH3_64bits(text.data(), text.size()));
}

std::string canonical(std::string_view key) {
  std::string result(key);
  std::ranges::replace(result, '_', '-');
  return result;
}

Names nearest(std::string_view typed, const Names& candidates) {
  const std::string wanted = folded(typed);
  // A shared scope is no likeness, so the allowance grows with the last part alone.
  const size_t last_part = wanted.size() - (wanted.rfind('.') + 1);
  const size_t allowance = std::max<size_t>(1, (last_part + 1) / 3);
  size_t best = allowance + 1;
  Names result;
  for (const std::string& candidate : candidates) {
    const std::string offered = folded(candidate);
    size_t distance = edit_distance(wanted, offered);
    if (is_part_of(wanted, offered)) distance = std::min(distance, allowance);
    if (distance > allowance || distance > best) continue;
    if (distance < best) result.clear();
    best = distance;
    if (result.size() < kMostSuggestions && !contains(result, candidate)) {
      result.push_back(candidate);
    }
  }
  return result;
}

std::string suggest(std::string_view typed, const Names& candidates, std::string_view otherwise,
                    std::string_view prefix) {
  Names names = nearest(typed, candidates);
  if (names.empty()) return std::string(otherwise);
  for (std::string& name : names) name.insert(0, prefix);
  return "; did you mean " + either(names) + "?";
}

}  // namespace dshost::host
