// The part of Settings that writes JSON.
#include <nlohmann/json.hpp>

#include "host/base/error.hpp"
#include "host/plan/settings.hpp"

namespace dshost::host {
namespace {

using nlohmann::json;

json from_value(const Value& value) {
  return std::visit(
      []<class Held>(const Held& held) {
        if constexpr (std::is_same_v<Held, std::monostate>) {
          return json();
        } else {
          return json(held);
        }
      },
      value);
}

std::string dump(const json& object) {
  for (const auto& [key, value] : object.items()) {
    try {
      value.dump();
    } catch (const json::type_error&) {
      throw UsageError("the value of " + quote(key) + " is not UTF-8, so it cannot be recorded");
    }
  }
  return object.dump(2) + "\n";
}

// `object` with the settings that are `wanted` and not secret.
json with_values(json object, const Settings& settings, bool (*wanted)(const Option&)) {
  for (const auto& [name, setting] : settings.all()) {
    if (!setting.option.secret && wanted(setting.option)) object[name] = from_value(setting.value);
  }
  return object;
}

}  // namespace

std::string Settings::job_json() const {
  return dump(with_values(lists_, *this, [](const Option&) { return true; }));
}

std::string Settings::config_json() const {
  return dump(with_values(lists_, *this, [](const Option& option) { return !option.transient; }));
}

std::string Settings::shared_json() const {
  return dump(
      with_values(json::object(), *this, [](const Option& option) { return !option.per_node; }));
}

std::string Settings::result_json() const {
  json object = with_values(json::object(), *this, [](const Option& option) {
    return option.alters_result && !option.transient;
  });
  for (const auto& [key, name] : deciding_plugins_) object[key] = from_value(name);
  return dump(object);
}

}  // namespace dshost::host
