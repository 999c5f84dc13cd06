// Which plugins take part in a run.
#pragma once

#include <string>
#include <vector>

#include "host/choice.hpp"
#include "host/machine.hpp"

namespace dshost::host {

// Starts with what the layers name; the rest is filled in once the number of ranks is known.
class Selection {
 public:
  // Adds the model's defaults to `layers`, and rewrites `--plugin sgd` as `--optim.name sgd`.
  Selection(Layers& layers, const Registry& registry, const Machine& machine);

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
  // What --no-plugin kept out.
  Names excluded() const;

  // Puts a default strategy in the place of the present one, if any.
  void use_strategy(const std::string& name, const Registry& registry);

  // Settings of a plugin that is out of the run are harmless in layers up to `level`.
  void retire(const PluginRef& file, size_t level);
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

  void choose_model(Layers& layers, const Registry& registry);
  void read_exclusions(const Layers& layers, const Registry& registry);
  void add_named(Layers& layers, const Registry& registry);
  void add_defaults(Layers& layers, const Registry& registry);
  void add_to_list(Choice choice);
  void choose_accelerator(const Layers& layers, const Registry& registry, const Machine& machine);
  void choose_updater(const Layers& layers, const Registry& registry, Kind kind,
                      const std::string& scope);
  bool is_excluded(const std::string& name, size_t level) const;
  Choice needed(Choice choice) const;

  Choice model_;
  Choice accelerator_;
  std::vector<Choice> listed_;
  std::vector<Choice> updaters_;
  std::vector<Exclusion> exclusions_;
  std::vector<Retired> retired_;
  Names warnings_;
};

}  // namespace dshost::host
