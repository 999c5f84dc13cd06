// A run directory keeps the site's defaults with which it began, so that a later edit of the site's
// file does not reach a run that is resumed or requeued.
//
// Plugin folders, paths and addresses are not kept. A site must be able to move things, and a run
// directory from a stranger must not say where code comes from or where data goes.
#pragma once

#include <filesystem>
#include <optional>

#include "host/config/layers.hpp"
#include "host/registry/registry.hpp"

namespace dshost::host {

// The part of a checked layer that is kept, as a config file. Empty if there is none.
std::string site_record_of(const Layer& site, const Registry& registry);

// Does nothing in a directory that holds a checkpoint or final weights.
void keep_site_record(const std::string& record, const std::filesystem::path& run_directory);

// What stands in for the checked layer `site` in this directory. Nothing if `site` itself will do.
std::optional<Layer> recall_site_defaults(const Layer& site, const Registry& registry,
                                          const std::filesystem::path& run_directory,
                                          Names& warnings);

}  // namespace dshost::host
