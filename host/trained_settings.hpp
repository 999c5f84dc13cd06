// The model's settings with which the weights to evaluate were trained. Many, such as the number of
// attention heads, change what the weights mean and leave their shapes alone.
#pragma once

#include <string>

#include "host/selection.hpp"

namespace dshost::host {

// Makes them the model's defaults, and refuses others unless --allow-changes is given. Paths may
// differ, so that other data can be evaluated. Does nothing for weights without such a record.
void adopt_trained_settings(Layers& layers, const Selection& selection, const Registry& registry);

}  // namespace dshost::host
