// Finding LibTorch. No binary names its folder: the host opens its libraries by path, and the
// loader then gives those to every plugin that asks for them by name, whatever its own search path.
#pragma once

#include "host/registry.hpp"

namespace dshost::host {

// Opens the parts of LibTorch that the file links, if any, and checks their release against its
// stamp. They are the site's, else the packaged ones, else the system's. Throws UsageError.
void open_libtorch_for(const PluginFile& file, const Installation& installation);

}  // namespace dshost::host
