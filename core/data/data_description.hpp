// What tells one split's data from another's.
#pragma once

#include <cmath>
#include <cstdint>
#include <map>
#include <nlohmann/json.hpp>
#include <string>

namespace dshost {

struct DataDescription {
  int64_t samples = 0;
  std::string files;  // see DataIdentity::describe
  // Hashes of the weights, classes and sources, as far as the run uses them, by those words.
  std::map<std::string, std::string> traits;

  // The rest is of a few samples from all over the split, or from the start of a stream. They stand
  // in for files that the plugin does not name, and show a change in how it reads them.
  std::string sample_hash;
  std::string integer_hash;  // without the floating-point tensors
  double sum = 0;            // of those, with signs that depend on the position
  double magnitude = 0;      // the sum of their absolute values

  // What is left to compare where augmentation may round differently, as on another processor.
  [[nodiscard]] nlohmann::json outline() const {
    return {{"integers", integer_hash}, {"sum", sum}, {"magnitude", magnitude}};
  }
};

inline bool outlines_agree(const nlohmann::json& a, const nlohmann::json& b) {
  constexpr double kRounding = 1e-6;
  const auto is_close = [&](const char* key) {
    return a.at(key) == b.at(key) || std::abs(a.at(key).get<double>() - b.at(key).get<double>()) <=
                                         kRounding * a.at("magnitude").get<double>();
  };
  return a.at("integers") == b.at("integers") && is_close("sum") && is_close("magnitude");
}

}  // namespace dshost
