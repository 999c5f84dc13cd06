#include "host/registry/plugin_hash.hpp"

#include "core/job/version.hpp"
#include "core/store/durable_file.hpp"

namespace dshost::host {

std::string hash_of_build(const PluginFile& file) {
  return file.model_file ? file.model_file->hash : store::checksum_file(file.path);
}

bool is_shipped(const PluginFile& file) {
  std::error_code absent;
  return equivalent(file.path.parent_path(), Installation::of_this_program().plugins, absent);
}

std::string version_of(const PluginFile& file) {
  return file.manifest.version.empty() && is_shipped(file) ? kVersion : file.manifest.version;
}

}  // namespace dshost::host
