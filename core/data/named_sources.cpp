#include "core/data/named_sources.hpp"

#include <algorithm>
#include <cctype>
#include <dshost/sdk/utf8.hpp>
#include <set>
#include <stdexcept>

namespace dshost {
namespace {

// A name must fit into --data.mix, into a metric's name and into JSON.
bool is_usable(const std::string& name) {
  const auto is_bad = [](unsigned char byte) {
    return std::iscntrl(byte) != 0 || byte == ',' || byte == '=';
  };
  return !name.empty() && name.front() != ' ' && name.back() != ' ' &&
         std::ranges::none_of(name, is_bad) && valid_utf8(name) == name;
}

std::vector<std::string> read_names(const dsh_split& split, const std::string& data) {
  std::vector<std::string> names;
  std::set<std::string> seen;
  for (uint64_t i = 0; i < split.source_count; ++i) {
    const bool is_given = split.source_names != nullptr && split.source_names[i] != nullptr;
    std::string name = is_given ? split.source_names[i] : "";
    if (!is_usable(name)) {
      std::ranges::replace_if(
          name, [](unsigned char byte) { return std::iscntrl(byte) != 0; }, '?');
      throw std::runtime_error(
          "the " + data + " has a source named '" + valid_utf8(name) + "', but a name must be " +
          "UTF-8 and not empty, with no comma, equals sign, control character or outer space");
    }
    if (!seen.insert(name).second) {
      throw std::runtime_error("the " + data + " has two sources named '" + name + "'");
    }
    names.push_back(std::move(name));
  }
  return names;
}

std::vector<KeySet> scattered_keys(const dsh_split& split, const std::string& data) {
  std::vector<std::vector<int64_t>> members(split.source_count);
  for (int64_t key = 0; key < split.samples; ++key) {
    const int32_t source = split.sources[key];
    if (source < 0 || source >= std::ssize(members)) {
      throw std::runtime_error("sample " + std::to_string(key) + " of the " + data +
                               " is of source " + std::to_string(source) + ", but the data names " +
                               std::to_string(members.size()) + " sources, which count from 0");
    }
    members[source].push_back(key);
  }
  return {std::make_move_iterator(members.begin()), std::make_move_iterator(members.end())};
}

std::vector<KeySet> consecutive_keys(const dsh_split& split, const std::string& data) {
  std::vector<KeySet> sets;
  std::string sizes;
  int64_t first = 0;
  bool fits = true;
  for (uint64_t i = 0; i < split.source_count; ++i) {
    const int64_t size = split.source_sizes != nullptr ? split.source_sizes[i] : 0;
    sizes += (i == 0 ? "" : " + ") + std::to_string(size);
    fits = fits && size >= 0 && size <= split.samples - first;
    if (fits) first += sets.emplace_back(first, size).size();
  }
  if (fits && first == split.samples) return sets;
  throw std::runtime_error("the " + data + " has " + std::to_string(split.samples) +
                           " samples, but its sources have " + sizes);
}

}  // namespace

std::vector<NamedKeys> read_sources(const dsh_split& split, const std::string& data) {
  if (split.samples == DSH_STREAM && (split.source_count > 0 || split.weights != nullptr)) {
    throw std::runtime_error("the " + data + " is a stream, which can have neither weights nor " +
                             "named sources: give its number of samples");
  }
  if (split.samples == DSH_STREAM || (split.source_count == 0 && split.sources == nullptr))
    return {};
  const std::vector<std::string> names = read_names(split, data);
  const std::vector<KeySet> keys =
      split.sources != nullptr ? scattered_keys(split, data) : consecutive_keys(split, data);
  std::vector<NamedKeys> sources;
  sources.reserve(names.size());
  for (size_t i = 0; i < names.size(); ++i) sources.emplace_back(names[i], keys[i]);
  return sources;
}

std::string describe_sources(std::span<const NamedKeys> sources) {
  std::string text;
  for (const NamedKeys& source : sources) {
    text += (text.empty() ? "" : ", ") + source.name + "=" + std::to_string(source.keys.size());
  }
  return text;
}

}  // namespace dshost
