#include "host/plan/choice.hpp"

#include "host/base/error.hpp"

namespace dshost::host {
namespace {

std::string key_that_names(const Layer& layer, const std::string& given) {
  if (given == layer.model) return "model";
  if (contains(layer.plugins, given)) return "plugin";
  const auto found = std::ranges::find(layer.assignments, given, &Assignment::text);
  return found == layer.assignments.end() ? "" : found->key;
}

}  // namespace

Choice choose(const Registry& registry, const std::string& reference, std::optional<Kind> kind,
              size_t level) {
  const PluginRef file = registry.get(reference, kind);
  Choice choice{
      .file = file,
      .reference = registry.is_path(reference) ? file->path.string() : file->manifest.name,
      .scope = file->manifest.scope(),
      .implied_level = level,
      .level = level};
  const auto alias = file->manifest.aliases.find(reference);
  if (alias != file->manifest.aliases.end()) choice.implied = alias->second;
  return choice;
}

Choice choose_from(const Layers& layers, size_t level, const Registry& registry,
                   const std::string& given, std::optional<Kind> kind) {
  const Layer& layer = layers[level];
  const std::string reference = layer.reference(given, registry);
  try {
    return choose(registry, reference, kind, level);
  } catch (const UsageError& error) {
    if (layer.origin.empty()) throw;
    throw UsageError(layer.place(key_that_names(layer, given)) + ": " + error.what());
  }
}

bool is_same_file(const PluginRef& a, const PluginRef& b) {
  std::error_code ignored;
  return a->path == b->path || std::filesystem::equivalent(a->path, b->path, ignored);
}

}  // namespace dshost::host
