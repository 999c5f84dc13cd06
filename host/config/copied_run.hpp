// A run's config.json names plugins and their folders by the paths that they had. On another
// machine, or after the build folder has gone, those lead nowhere.
#pragma once

#include "host/config/layers.hpp"

namespace dshost::host {

// Both leave a layer alone unless it is the config.json of a run.

void drop_missing_plugin_folders(Layer& layer);

// A plugin that is not where the layer says becomes the run's own copy of it, or, if that cannot be
// loaded here, the plugin of the same name on the search path.
void relocate_plugins(Layer& layer, const Registry& registry);

}  // namespace dshost::host
