// Which plugins take part in a run.
#pragma once

#include <string>
#include <vector>

#include "host/plan/choice.hpp"
#include "host/plan/machine.hpp"

namespace dshost::host {

// The setting that chooses the plugin of this kind, or null if there is none.
const char* choosing_key(Kind kind);

// Whether the variable of its "default-if-env" is set.
bool is_default_here(const Manifest& manifest);

class Selection {
 public:
  // What the layers name, and the defaults that do not depend on the number of ranks.
  Selection(Layers layers, const Registry& registry, const Machine& machine);

  // The same with a strategy for this many ranks. Unless the job `is_placed`, a scheduler may yet
  // report more.
  [[nodiscard]] Selection with_strategy(int world_size, bool is_placed,
                                        const Registry& registry) const;

  // With the model's defaults, and with `--plugin sgd` rewritten as `--optim.name sgd`.
  const Layers& layers() const { return layers_; }
  // --devices, or zero if it is unset or a higher layer names a strategy of one rank.
  int devices() const { return devices_; }
  const Choice& model() const { return model_; }
  const Choice& accelerator() const { return accelerator_; }
  // The strategy, the data plugin and the callbacks, in the order in which they were named.
  const std::vector<Choice>& listed() const { return listed_; }
  // The optimizers and their schedules.
  const std::vector<Choice>& updaters() const { return updaters_; }
  // In the order of Job::plugins.
  std::vector<Choice> all() const;
  const Choice* find(Kind kind) const;
  const Names& warnings() const { return warnings_; }
  Names loaded() const;
  // What --no-plugin kept out.
  Names excluded() const;
  // Whether the key is that of a plugin which a higher layer has put out of the run.
  bool is_retired(const std::string& key, size_t level) const;

 private:
  struct Retired {
    std::string scope;
    PluginRef file;  // null if it is not installed
    size_t level;
  };
  struct Exclusion {
    std::string name;
    size_t level;
  };

  void choose_model(const Registry& registry);
  void read_exclusions(const Registry& registry);
  void add_named(const Registry& registry);
  void add_defaults(const Registry& registry);
  void add_to_list(Choice choice);
  void choose_accelerator(const Registry& registry, const Machine& machine);
  std::string default_accelerator(const Registry& registry, const Machine& machine) const;
  void choose_updater(const Registry& registry, Kind kind, const std::string& scope);
  void read_devices(const Registry& registry);
  bool is_excluded(const std::string& name, size_t level) const;
  Choice needed(Choice choice) const;
  void retire(const PluginRef& file, size_t level);
  void retire_below(size_t level, const std::string& key, const Registry& registry);

  Layers layers_;
  int devices_ = 0;
  Choice model_;
  Choice accelerator_;
  std::vector<Choice> listed_;
  std::vector<Choice> updaters_;
  std::vector<Exclusion> exclusions_;
  std::vector<Retired> retired_;
  Names warnings_;
};

}  // namespace dshost::host
