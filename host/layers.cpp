#include "host/layers.hpp"

#include "host/error.hpp"
#include "host/manifest.hpp"

namespace dshost::host {
namespace {

Value read(const Option& option, const Assignment& given, const Layer& layer) {
  if (given.form == Form::kBare) {
    if (option.type == OptionType::kBool) return true;
    throw UsageError("needs a value");
  }
  if (given.form == Form::kNull || (option.takes_none() && given.text == "none")) {
    if (!is_set(option.fallback)) return {};
    throw UsageError("cannot be unset; give it a value, or leave it out for the default");
  }
  return parse_value(option, given.text, layer.folder);
}

}  // namespace

const Assignment* Layer::find(const std::string& key) const {
  const std::string wanted = canonical(key);
  for (size_t i = assignments.size(); i-- > 0;) {
    if (canonical(assignments[i].key) == wanted) return &assignments[i];
  }
  return nullptr;
}

std::string Layer::label(const std::string& key) const {
  return source == Source::kFlags ? "--" + key : origin + ": " + key;
}

std::string Layer::reference(const std::string& name_or_path) const {
  return is_path(name_or_path) ? absolute_path(name_or_path, folder).string() : name_or_path;
}

std::string general_key(const std::string& scope, const std::string& name) {
  return scoped(scope.substr(0, scope.find('.')), name);
}

Layers::Layers(std::vector<Layer> files, Layer flags) : layers_{{.source = Source::kModel}} {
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
  if (!found) return option.fallback;
  const Layer& layer = layers_[found->level];
  try {
    return read(option, *found->assignment, layer);
  } catch (const UsageError& error) {
    throw UsageError(layer.label(found->assignment->key) + ": " + error.what());
  }
}

}  // namespace dshost::host
