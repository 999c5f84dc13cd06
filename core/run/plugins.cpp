#include "core/run/plugins.hpp"

#include "core/job/job.hpp"

namespace dshost {

Plugins::Plugins(const Job& job) {
  for (const JobPlugin& plugin : job.plugins) {
    instances_.push_back({.index = static_cast<int32_t>(instances_.size()),
                          .name = plugin.name,
                          .kind = plugin.kind,
                          .scope = plugin.scope,
                          .table = plugin.table,
                          .host = Host(plugin.host),
                          .status = job.status});
  }
}

void Plugins::destroy_all() {
  while (created_ > 0) {
    const Instance& instance = instances_[--created_];
    if (instance.table->destroy == nullptr) continue;
    instance.on_its_behalf([&] { instance.table->destroy(instance.self); });
  }
}

void Plugins::destroy_those_that_compute() {
  while (created_ > 0) {
    const Instance& instance = instances_[--created_];
    if (instance.kind != "callback" && instance.table->destroy != nullptr) {
      instance.table->destroy(instance.self);
    }
  }
}

const Instance* Plugins::create_next() {
  if (created_ == instances_.size()) return nullptr;
  Instance& instance = instances_[created_];
  instance.on_its_behalf(
      [&] { instance.host.check(instance.table->create(&instance.host.table(), &instance.self)); });
  ++created_;
  return &instance;
}

const Instance* Plugins::find_kind(std::string_view kind) const {
  const auto found = std::ranges::find(instances_, kind, &Instance::kind);
  return found == instances_.end() ? nullptr : &*found;
}

const Instance& Plugins::of_kind(std::string_view kind) const {
  const Instance* found = find_kind(kind);
  if (found == nullptr) throw UsageError("the run has no " + std::string(kind) + " plugin");
  return *found;
}

const Instance& Plugins::of_scope(std::string_view scope) const {
  const auto found = std::ranges::find(instances_, scope, &Instance::scope);
  if (found == instances_.end())
    throw UsageError("no plugin of this run takes the options --" + std::string(scope) + ".*");
  return *found;
}

}  // namespace dshost
