#include "notation.hpp"

#include <charconv>
#include <stdexcept>

namespace slurm {
namespace {

using Names = std::vector<std::string>;

constexpr size_t kLongestName = 255;
constexpr size_t kNowhere = std::string_view::npos;

[[noreturn]] void refuse(std::string_view text, const std::string& fault) {
  constexpr size_t kShown = 60;
  throw std::invalid_argument("'" + std::string(text.substr(0, kShown)) +
                              (text.size() > kShown ? "...' " : "' ") + fault);
}

void check_node_count(std::string_view text, uint64_t count) {
  if (count > kMostNodes) refuse(text, "makes more than " + std::to_string(kMostNodes) + " nodes");
}

// A separator between brackets separates nothing.
std::vector<std::string_view> split(std::string_view text, char separator) {
  std::vector<std::string_view> parts;
  size_t start = 0;
  bool bracketed = false;
  for (size_t i = 0; i < text.size(); ++i) {
    if (text[i] == '[' || text[i] == ']') bracketed = text[i] == '[';
    if (text[i] != separator || bracketed) continue;
    parts.push_back(text.substr(start, i - start));
    start = i + 1;
  }
  parts.push_back(text.substr(start));
  return parts;
}

// "08-10,3": a range is as wide as its first number.
Names expand_ranges(std::string_view text) {
  Names numbers;
  for (const std::string_view range : split(text, ',')) {
    const size_t dash = range.find('-');
    const std::string_view first = range.substr(0, dash);
    const uint64_t low = parse_number(first);
    const uint64_t high = dash == kNowhere ? low : parse_number(range.substr(dash + 1));
    if (high < low) refuse(range, "runs backwards");
    check_node_count(text, numbers.size() + high - low + 1);
    for (uint64_t number = low; number <= high; ++number) {
      std::string digits = std::to_string(number);
      if (digits.size() < first.size()) digits.insert(0, first.size() - digits.size(), '0');
      numbers.push_back(std::move(digits));
    }
  }
  return numbers;
}

// "rack[1-2]n[1-4]": the last bracket counts fastest.
Names expand_pattern(std::string_view pattern) {
  Names names{""};
  for (std::string_view rest = pattern; !rest.empty();) {
    Names endings;
    if (rest.front() == '[') {
      const size_t close = rest.find(']');
      if (close == kNowhere) refuse(pattern, "lacks a ]");
      endings = expand_ranges(rest.substr(1, close - 1));
      rest.remove_prefix(close + 1);
    } else {
      if (rest.front() == ']') refuse(pattern, "lacks a [");
      rest.remove_prefix(endings.emplace_back(rest.substr(0, rest.find_first_of("[]"))).size());
    }
    check_node_count(pattern, names.size() * endings.size());
    Names longer;
    for (const std::string& name : names) {
      for (const std::string& ending : endings) {
        if (name.size() + ending.size() > kLongestName) refuse(pattern, "is too long for a name");
        longer.push_back(name + ending);
      }
    }
    names = std::move(longer);
  }
  return names;
}

}  // namespace

uint32_t parse_number(std::string_view text) {
  constexpr size_t kMostDigits = 20;  // padding included
  uint32_t number = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  if (error != std::errc() || end != text.end() || text.size() > kMostDigits) {
    refuse(text, "is not a 32-bit number");
  }
  return number;
}

std::vector<std::string> expand_node_list(std::string_view text) {
  Names nodes;
  for (const std::string_view pattern : split(text, ',')) {
    if (pattern.empty()) refuse(text, "has an empty name");
    const Names names = expand_pattern(pattern);
    check_node_count(text, nodes.size() + names.size());
    nodes.insert(nodes.end(), names.begin(), names.end());
  }
  return nodes;
}

std::vector<uint32_t> expand_task_counts(std::string_view text) {
  std::vector<uint32_t> counts;
  for (std::string_view group : split(text, ',')) {
    size_t nodes = 1;
    if (const size_t open = group.find("(x"); open != kNowhere && group.ends_with(')')) {
      nodes = parse_number(group.substr(open + 2, group.size() - open - 3));
      group = group.substr(0, open);
    }
    check_node_count(text, counts.size() + nodes);
    counts.insert(counts.end(), nodes, parse_number(group));
  }
  return counts;
}

uint32_t count_gpus(std::string_view text) {
  uint32_t count = 0;
  for (const std::string_view kind : split(text, ','))
    count += parse_number(split(kind, ':').back());
  return count;
}

std::optional<std::chrono::seconds> parse_time(std::string_view text) {
  if (text == "UNLIMITED" || text == "NOT_SET") return std::nullopt;
  const size_t dash = text.find('-');
  const auto fields = split(dash == kNowhere ? text : text.substr(dash + 1), ':');
  if (fields.size() != 3 && (fields.size() != 2 || dash != kNowhere)) refuse(text, "is not a time");
  std::chrono::seconds time{0};
  for (const std::string_view field : fields) {
    time = time * 60 + std::chrono::seconds(parse_number(field));
  }
  return time + std::chrono::days(dash == kNowhere ? 0 : parse_number(text.substr(0, dash)));
}

}  // namespace slurm
