// This rank's plugin instances, and calls into them.
#pragma once

#include <dshost/model.h>

#include <algorithm>
#include <cstring>
#include <dshost/sdk/host.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/job/rank_status.hpp"

namespace dshost {

struct Job;

struct Instance {
  int32_t index;  // in Job::plugins
  std::string name;
  std::string kind;
  std::string scope;
  const dsh_plugin* table;
  Host host;
  RankStatus* status;
  void* self = nullptr;
  // A model's: from the start of a filler batch until the next batch or event.
  mutable bool in_filler = false;

  // Leaves this plugin's name in the rank's status if `body` throws or crashes.
  template <class Body>
  void on_its_behalf(const Body& body) const {
    const int32_t outer = status->plugin.load(std::memory_order_relaxed);
    status->plugin.store(index, std::memory_order_relaxed);
    body();
    status->plugin.store(outer, std::memory_order_relaxed);
  }
};

// One interface of one instance. Entries that the plugin is too old to have are null.
template <class Table>
class Interface {
 public:
  Interface(const Instance& instance, const Table& table) : instance_(&instance) {
    std::memcpy(&table_, &table, std::min<size_t>(table.size, sizeof table_));
  }

  [[nodiscard]] const Instance& instance() const { return *instance_; }
  const Table* operator->() const { return &table_; }

  template <class Function, class... Arguments>
  void call(Function Table::* function, Arguments... arguments) const {
    (note_batch(arguments), ...);
    instance_->on_its_behalf([&] { call_unattributed(function, arguments...); });
  }

  // For threads other than the main one, to which the rank's status belongs.
  template <class Function, class... Arguments>
  void call_unattributed(Function Table::* function, Arguments... arguments) const {
    instance_->host.check(ask(function, arguments...));
  }

  // For entries that cannot fail.
  template <class Function, class... Arguments>
  auto ask(Function Table::* function, Arguments... arguments) const {
    if (table_.*function == nullptr) {
      throw UsageError("plugin '" + instance_->name + "' lacks a function that this run needs");
    }
    return (table_.*function)(instance_->self, arguments...);
  }

 private:
  template <class Argument>
  void note_batch([[maybe_unused]] Argument argument) const {
    if constexpr (std::is_same_v<Table, dsh_model> &&
                  std::is_convertible_v<Argument, const dsh_step*>) {
      instance_->in_filler = argument->filler != 0;
    }
  }

  const Instance* instance_;
  Table table_{};
};

template <class Table>
std::optional<Interface<Table>> find_interface(const Instance& instance, const char* id) {
  const auto* table = static_cast<const Table*>(instance.table->get_interface(instance.self, id));
  if (table == nullptr) return std::nullopt;
  return Interface<Table>(instance, *table);
}

template <class Table>
Interface<Table> require_interface(const Instance& instance, const char* id) {
  const auto found = find_interface<Table>(instance, id);
  if (!found) {
    throw UsageError("the " + instance.kind + " '" + instance.name +
                     "' does not implement the interface " + id + ", which this run needs");
  }
  return *found;
}

class Plugins {
 public:
  explicit Plugins(const Job& job);

  // Creates the next instance in the job's order, or returns null after the last.
  const Instance* create_next();
  // In reverse order. Only a run that has succeeded does this.
  void destroy_all();
  // The model, the strategy and the accelerator, after a failure.
  void destroy_those_that_compute();

  [[nodiscard]] const std::vector<Instance>& all() const { return instances_; }
  [[nodiscard]] const Instance* find_kind(std::string_view kind) const;
  [[nodiscard]] const Instance& of_kind(std::string_view kind) const;
  [[nodiscard]] const Instance& of_scope(std::string_view scope) const;

 private:
  std::vector<Instance> instances_;
  size_t created_ = 0;
};

}  // namespace dshost
