// The part of Settings that writes JSON.
#include <nlohmann/json.hpp>

#include "host/error.hpp"
#include "host/settings.hpp"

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

}  // namespace

std::string Settings::to_json(bool with_transient) const {
  json object(lists_);
  for (const auto& [name, setting] : settings_) {
    if (!setting.option.secret && (with_transient || !setting.option.transient)) {
      object[name] = from_value(setting.value);
    }
  }
  return dump(object);
}

std::string Settings::job_json() const { return to_json(true); }

std::string Settings::config_json() const { return to_json(false); }

std::string Settings::result_json() const {
  json object;
  for (const auto& [name, setting] : settings_) {
    const Option& option = setting.option;
    if (option.alters_result && !option.secret && !option.transient) {
      object[name] = from_value(setting.value);
    }
  }
  for (const auto& [key, name] : deciding_plugins_) object[key] = from_value(name);
  return dump(object);
}

}  // namespace dshost::host
