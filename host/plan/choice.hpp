// A plugin as one run names it.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "host/config/layers.hpp"
#include "host/registry/registry.hpp"

namespace dshost::host {

struct Choice {
  PluginRef file;
  std::string reference;  // its name, or its absolute path if it was given by path
  std::string scope;
  std::vector<Assignment> implied;  // by the alias that named it
  size_t implied_level = 0;         // of the layer that holds that alias
  size_t level = 0;                 // of the highest layer that named it

  const Manifest& manifest() const { return file->manifest; }
};

// Throws UsageError as Registry::get does.
Choice choose(const Registry& registry, const std::string& reference, std::optional<Kind> kind = {},
              size_t level = 0);

// The same for what a layer names. Errors say which file or manifest that was.
Choice choose_from(const Layers& layers, size_t level, const Registry& registry,
                   const std::string& given, std::optional<Kind> kind = {});

bool is_same_file(const PluginRef& a, const PluginRef& b);

}  // namespace dshost::host
