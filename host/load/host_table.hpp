// The host's side of dsh_host.
#pragma once

#include <dshost/plugin.h>

#include <string>

#include "core/job/services.hpp"
#include "host/base/log.hpp"
#include "host/plan/settings.hpp"

namespace dshost::host {

// What all the plugins of one process share.
struct HostContext {
  HostContext(const Settings& run_settings, Log process_log)
      : settings(run_settings), config_json(settings.config_json()), log(std::move(process_log)) {}

  const Settings& settings;
  std::string config_json;
  Log log;
  Services services;
};

// The table of one plugin instance, which keeps its address: it must not move.
class HostTable : public dsh_host {
 public:
  HostTable(const HostContext& context, std::string name, std::string scope);
  HostTable(const HostTable&) = delete;
  HostTable& operator=(const HostTable&) = delete;

 private:
  static const HostTable& of(const dsh_host* table) {
    return *static_cast<const HostTable*>(table);
  }
  dsh_error* read(const std::string& name, dsh_option* value) const;

  const HostContext& context_;
  std::string name_;
  std::string scope_;
};

}  // namespace dshost::host
