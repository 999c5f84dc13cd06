#include "core/loop/settings.hpp"

#include <dshost/sdk/host.hpp>
#include <nlohmann/json.hpp>

namespace dshost {

template <class T>
std::optional<T> Settings::find(const std::string& name) const {
  const auto found = values_->find(name);
  if (found == values_->end() || found->is_null()) return std::nullopt;
  return found->get<T>();
}

template std::optional<int64_t> Settings::find(const std::string&) const;
template std::optional<double> Settings::find(const std::string&) const;
template std::optional<bool> Settings::find(const std::string&) const;
template std::optional<std::string> Settings::find(const std::string&) const;

void Settings::refuse_unset(const std::string& name) {
  throw UsageError("--" + name + " needs a value");
}

}  // namespace dshost
