// A plugin, loaded and described for the core.
#pragma once

#include "core/job/job.hpp"
#include "host/load/library.hpp"
#include "host/plan/choice.hpp"
#include "host/registry/plugin_hash.hpp"

namespace dshost::host {

// The caller gives it its host table. `hash` is that of its build.
inline JobPlugin load_job_plugin(const Choice& choice, std::string hash) {
  const PluginFile& file = *choice.file;
  return {.name = file.manifest.name,
          .kind = name_of(file.manifest.kind),
          .scope = choice.scope,
          .manifest = nlohmann::json::parse(file.manifest.note.json),
          .table = &load_plugin(file),
          .version = version_of(file),
          .hash = std::move(hash),
          .own_file = file.model_file || is_shipped(file) ? "" : file.path};
}

inline JobPlugin load_job_plugin(const Choice& choice) {
  return load_job_plugin(choice, hash_of_build(*choice.file));
}

}  // namespace dshost::host
