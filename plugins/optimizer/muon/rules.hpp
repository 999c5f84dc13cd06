// Which parameters take Muon's rule, and which are left to AdamW.
#pragma once

#include <dshost/whole_parameters.h>
#include <fnmatch.h>

#include <algorithm>
#include <dshost/sdk/host.hpp>
#include <functional>
#include <numeric>
#include <optional>
#include <span>
#include <sstream>
#include <string>
#include <vector>

namespace muon {

using Parameters = std::span<const dsh_parameter* const>;

inline int64_t elements_of(const dsh_parameter& parameter) {
  return std::reduce(parameter.shape, parameter.shape + parameter.dimensions, int64_t{1},
                     std::multiplies());
}

// A convolution's kernel counts, with a row for each output channel. Three dimensions do not, since
// they may as well be a stack of experts or a table of positions.
inline bool is_matrix(const dsh_parameter& parameter) {
  if (parameter.dimensions != 2 && parameter.dimensions < 4) return false;
  const int64_t rows = parameter.shape[0];
  return rows > 1 && elements_of(parameter) > rows;
}

class Rules {
 public:
  Rules(const std::optional<std::string>& adamw_for, Parameters parameters) {
    std::istringstream list(adamw_for.value_or(kEmbeddingsAndHeads));
    for (std::string pattern; std::getline(list >> std::ws, pattern, ',');) {
      pattern.erase(pattern.find_last_not_of(' ') + 1);
      if (pattern.empty()) continue;
      const auto is_named = [&](const dsh_parameter* each) { return matches(pattern, *each); };
      if (std::ranges::any_of(parameters, is_named)) {
        patterns_.push_back(pattern);
      } else if (adamw_for && !parameters.empty()) {
        throw dshost::UsageError(
            "--optim.adamw-for '" + pattern +
            "' matches no parameter; this model's parameters have names like '" +
            parameters.front()->names[0] + "'");
      }
    }
  }

  [[nodiscard]] bool takes_muon(const dsh_parameter& parameter) const {
    return is_matrix(parameter) && std::ranges::none_of(patterns_, [&](const std::string& pattern) {
             return matches(pattern, parameter);
           });
  }

 private:
  static constexpr const char* kEmbeddingsAndHeads =
      "*embed*,*wte.*,*wpe.*,*head.*,*classifier.*,score.*,output.*";

  static bool matches(const std::string& pattern, const dsh_parameter& parameter) {
    return std::ranges::any_of(
        std::span(parameter.names, parameter.name_count),
        [&](const char* name) { return fnmatch(pattern.c_str(), name, 0) == 0; });
  }

  std::vector<std::string> patterns_;
};

}  // namespace muon
