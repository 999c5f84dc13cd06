// A folder that `dshost pack` has written, in the place of MODEL.
#pragma once

#include <nlohmann/json_fwd.hpp>

#include "host/config/layers.hpp"

namespace dshost::host {

// If the layers name such a folder, this checks its files and names its plugin and weights instead.
// Its settings become a layer below the config files. Returns its pack.json, or else null.
nlohmann::json open_packed_model(Layers& layers, const Registry& registry, bool trains);

}  // namespace dshost::host
