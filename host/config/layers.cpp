#include "host/config/layers.hpp"

#include <nlohmann/json.hpp>

#include "host/base/error.hpp"
#include "host/config/spelling.hpp"
#include "host/registry/address.hpp"

namespace dshost::host {
namespace {

bool is_file(const Layer& layer) {
  return layer.source == Source::kFile || layer.source == Source::kSite;
}

std::string absolute_in(const Layer& layer, const std::string& text) {
  if (text.empty()) throw UsageError("the path is empty");
  return is_file(layer) ? path_in_file(text, layer.folder) : absolute_path(text, layer.folder);
}

Value value_in(const Layer& layer, const Option& option, const Assignment& given) {
  if (given.form == Form::kBare) {
    if (option.type == OptionType::kBool) return true;
    throw UsageError("needs a value");
  }
  if (given.form == Form::kNull || (option.takes_none() && given.is_none())) {
    // A table cannot tell empty text from none.
    if (!is_set(option.fallback) || option.fallback == Value(std::string())) return option.fallback;
    throw UsageError("cannot be unset; give it a value, or leave it out for the default");
  }
  refuse_ambiguous_number(option, given);
  const bool is_local = option.type == OptionType::kPath ||
                        (option.type == OptionType::kAddress && !is_remote(given.text));
  return parse_value(option, is_local ? absolute_in(layer, given.text) : given.text);
}

}  // namespace

Assignment assignment_of(const std::string& key, const nlohmann::json& value) {
  return {key, value.is_string() ? value.get<std::string>() : value.dump(),
          value.is_null() ? Form::kNull : Form::kText};
}

const Assignment* Layer::find(const std::string& key) const {
  const std::string wanted = canonical(key);
  for (size_t i = assignments.size(); i-- > 0;) {
    if (canonical(assignments[i].key) == wanted) return &assignments[i];
  }
  return nullptr;
}

std::string Layer::place(const std::string& key) const {
  if (source == Source::kFlags) return "the command line";
  const auto found = places.find(canonical(key));
  return found == places.end() ? origin : found->second;
}

std::string Layer::label(const std::string& key) const {
  return source == Source::kFlags ? "--" + key : place(key) + ": " + key;
}

Value Layer::read(const Option& option, const Assignment& given) const {
  try {
    return value_in(*this, option, given);
  } catch (const UsageError& error) {
    throw UsageError(label(given.key) + ": " + error.what());
  }
}

std::string Layer::path(const std::string& key, const std::string& text) const {
  try {
    return absolute_in(*this, text);
  } catch (const UsageError& error) {
    throw UsageError(label(key) + ": " + error.what());
  }
}

Names Layer::plugin_folders() const {
  Names folders;
  for (const std::string& given : plugin_dirs) folders.push_back(path("plugin-dir", given));
  return folders;
}

std::string general_key(const std::string& scope, const std::string& name) {
  return scoped(scope.substr(0, scope.find('.')), name);
}

Layers::Layers(std::vector<Layer> files, Layer flags, Layer site)
    : layers_{std::move(site), {.source = Source::kModel}} {
  for (Layer& file : files) layers_.push_back(std::move(file));
  layers_.push_back(std::move(flags));
}

std::optional<Layers::Found> Layers::find(const std::string& scope, const std::string& name) const {
  for (size_t level = size(); level-- > 0;) {
    for (const std::string& key : {scoped(scope, name), general_key(scope, name)}) {
      if (const Assignment* given = layers_[level].find(key)) return Found{level, given};
    }
  }
  return std::nullopt;
}

Value Layers::value(const std::string& scope, const Option& option) const {
  const auto found = find(scope, option.name);
  return found ? layers_[found->level].read(option, *found->assignment) : option.fallback;
}

}  // namespace dshost::host
