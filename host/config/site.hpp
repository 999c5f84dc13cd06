// The defaults that whoever runs the machine has set for everybody: the lowest layer.
#pragma once

#include <filesystem>

#include "host/config/layers.hpp"
#include "host/registry/registry.hpp"

namespace dshost::host {

inline constexpr const char* kSiteVariable = "DSHOST_SITE_DEFAULTS";
// Ends the origin of whatever the site has set. dshost-tune looks for it in a dry run.
inline constexpr const char* kSiteMark = " (site)";

// `variable` is the value of kSiteVariable, and may be null. The layer is empty if that is `none`,
// or if it is unset and `installed` does not exist. Its plugin folders are absolute.
Layer read_site_defaults(const std::filesystem::path& installed, const char* variable);

// Checks every key, whichever plugins the run has. A site may not decide what a run learns, so its
// edits change no result and move no run directory. What names something that is not installed is
// dropped with a warning, since one file may serve unlike machines.
Layer checked_site_defaults(Layer site, const Registry& registry, Names& warnings);

// The option of the core, or of an installed plugin, that `key` names. Null if there is none.
const Option* find_installed_option(const std::string& key, const Registry& registry);

}  // namespace dshost::host
