// The run's settings by type. The host has checked them against their manifests.
#pragma once

#include <cstdint>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>

namespace dshost {

class Settings {
 public:
  explicit Settings(const nlohmann::json& values) : values_(&values) {}

  // T is int64_t, double, bool or std::string.
  template <class T>
  [[nodiscard]] std::optional<T> find(const std::string& name) const;

  template <class T>
  [[nodiscard]] T get(const std::string& name) const {
    const std::optional<T> value = find<T>(name);
    if (!value) refuse_unset(name);
    return *value;
  }

 private:
  [[noreturn]] static void refuse_unset(const std::string& name);

  const nlohmann::json* values_;
};

}  // namespace dshost
