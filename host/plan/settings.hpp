// Every option of a run with its final value.
#pragma once

#include <map>
#include <string>

#include "host/config/layers.hpp"
#include "host/plan/selection.hpp"

namespace dshost::host {

struct Setting {
  Option option;
  Value value;
  std::string text;    // of the value
  std::string origin;  // where it was given; empty for the option's own default
};

class Settings {
 public:
  // Refuses keys that nothing in the run declares, wrong values, and missing required ones.
  Settings(Layers layers, const Selection& selection, const Registry& registry,
           const Names& plugin_dirs);

  const std::map<std::string, Setting>& all() const { return settings_; }
  // Either spelling of the name will do. Null if there is no such setting.
  const Setting* find(const std::string& name) const;
  const Value& operator[](const std::string& name) const { return settings_.at(name).value; }
  const std::string& text(const std::string& name) const { return settings_.at(name).text; }
  void set(const std::string& name, Value value);

  // As JSON. None of them holds a secret.
  std::string job_json() const;     // Job::settings
  std::string config_json() const;  // config.json: the same without transient options
  std::string shared_json() const;  // Job::shared_settings
  std::string result_json() const;  // Job::result_settings

 private:
  void declare(const Layers& layers, const std::string& scope, const Option& option);
  void declare_all(const Layers& layers, const Selection& selection, const Manifest& core);
  void record_plugins(const Selection& selection, const Names& plugin_dirs);
  void refuse_unknown_keys(const Layers& layers, const Selection& selection,
                           const Registry& registry) const;

  std::map<std::string, Setting> settings_;
  Names accepted_keys_;
  std::map<std::string, Names> lists_;
  std::map<std::string, Value> deciding_plugins_;  // by name, since a path may change
};

}  // namespace dshost::host
