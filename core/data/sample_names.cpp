#include "core/data/sample_names.hpp"

#include <algorithm>
#include <cctype>

#include "core/data/data_files.hpp"

namespace dshost {
namespace {

constexpr size_t kMostListed = 64;
constexpr size_t kMostNamed = 8;

std::string as_samples(const std::vector<std::string>& items) {
  return (items.size() == 1 ? "the sample " : "the samples ") + enumerate(items);
}

}  // namespace

std::string enumerate(std::vector<std::string> items) {
  std::erase(items, "");
  std::string text;
  for (size_t i = 0; i < items.size(); ++i) {
    text += (i == 0 ? "" : i + 1 == items.size() ? " and " : ", ") + items[i];
  }
  return text;
}

std::string with_name(int64_t key, std::string name) {
  // It may come from a data file, and goes to a terminal.
  std::ranges::replace_if(name, [](unsigned char byte) { return std::iscntrl(byte) != 0; }, '?');
  return std::to_string(key) + (name.empty() ? "" : " (" + name + ")");
}

std::string list_samples(std::span<const int64_t> keys) {
  std::vector<std::string> items;
  for (const int64_t key : keys.first(std::min(keys.size(), kMostListed))) {
    items.push_back(std::to_string(key));
  }
  if (keys.size() > kMostListed)
    items.push_back(std::to_string(keys.size() - kMostListed) + " more");
  return as_samples(items);
}

std::string describe_batch(const Batch& batch, int32_t split) {
  std::vector<std::string> named;
  if (batch.name_of && batch.keys.size() <= kMostNamed) {
    for (const int64_t key : batch.keys) named.push_back(with_name(key, batch.name_of(key)));
  }
  const std::string set = batch.source != nullptr ? std::string(" '") + batch.source + "'" : "";
  return "The batch held " + (named.empty() ? list_samples(batch.keys) : as_samples(named)) +
         " of the " + data_name(split) + set + ".";
}

std::string with_note(std::string error, const std::string& note) {
  const size_t backtrace = error.find("\nException raised from ");
  return error.insert(std::min(backtrace, error.size()), "\n  " + note);
}

}  // namespace dshost
