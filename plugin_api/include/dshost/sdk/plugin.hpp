// The base of every C++ plugin, and the macro that exports one. Needs no LibTorch.
//
//   class Bell : public dshost::Plugin {
//    public:
//     explicit Bell(dshost::Host host) : Plugin(host) {
//       on(DSH_EVENT_EPOCH_END, [host](const dsh_event&) { host.info("ding"); });
//     }
//   };
//   DSHOST_PLUGIN(Bell, {"name": "bell", "kind": "callback", "help": "Rings after each epoch"});
#pragma once

#include <dshost/callback.h>
#include <dshost/manifest.h>

#include <dshost/sdk/host.hpp>
#include <functional>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

namespace dshost {

// The base of every plugin, and all that a callback needs. Each rank makes its own instance.
class Plugin {
 public:
  explicit Plugin(Host host) : host_(host) {}
  Plugin(const Plugin&) = delete;
  Plugin& operator=(const Plugin&) = delete;
  virtual ~Plugin() = default;

  // An override answers for its own ids and leaves the rest to its base.
  virtual const void* find_interface(std::string_view id) {
    static constexpr dsh_callback kTable{
        .size = DSH_CALLBACK_SIZE,
        .subscriptions = [](void* self) { return as<Plugin>(self).subscriptions(); },
        .on_event = forward<&Plugin::dispatch>,
        .promises = [](void* self) { return as<Plugin>(self).promises_; }};
    return id == DSH_CALLBACK ? &kTable : nullptr;
  }

  [[nodiscard]] const Host& host() const { return host_; }
  [[nodiscard]] const dsh_run& run() const { return host_.service<dsh_run>(DSH_RUN); }

 protected:
  using Listener = std::function<void(const dsh_event&)>;

  // Listens for a DSH_EVENT_*. Call it from the constructor: dshost asks for listeners only once.
  void on(int32_t event, Listener listener) { listeners_.emplace_back(event, std::move(listener)); }

  // Makes DSH_PROMISE_* promises. Call it from the constructor, or from a model's `build`.
  void promise(uint64_t promises) { promises_ |= promises; }

  // Asks the run to save, stop or validate, with DSH_REQUEST_* bits and one of DSH_FROM_*.
  void request(uint32_t requests, int32_t from) const { run().request(&run(), requests, from); }

  // Adds to a metric of the evaluation under way, or else of the next training row. The logged
  // value is the total of `sum` divided by the total of `weight`, over all calls and ranks.
  void log_metric(const char* name, double sum, double weight = 1) const {
    host_.check(run().log_metric(&run(), name, sum, weight));
  }

  template <class Derived>
  static Derived& as(void* self) {
    return static_cast<Derived&>(*static_cast<Plugin*>(self));
  }

 private:
  template <auto Method>
  struct Forwarder;

  template <class Derived, class... Arguments, void (Derived::*Method)(Arguments...)>
  struct Forwarder<Method> {
    static dsh_error* call(void* self, Arguments... arguments) noexcept {
      auto& plugin = as<Derived>(self);
      return plugin.host().guard([&] { (plugin.*Method)(arguments...); });
    }
  };

 protected:
  // A C function for a table, which calls the method and returns what it throws as an error.
  template <auto Method>
  static constexpr auto forward = &Forwarder<Method>::call;

 private:
  [[nodiscard]] uint64_t subscriptions() const {
    uint64_t bits = 0;
    for (const auto& [type, listener] : listeners_) bits |= DSH_EVENT_BIT(type);
    return bits;
  }

  void dispatch(const dsh_event* event) {
    for (const auto& [type, listener] : listeners_) {
      if (type == event->type) listener(*event);
    }
  }

  Host host_;
  std::vector<std::pair<int32_t, Listener>> listeners_;
  uint64_t promises_ = 0;
};

// A metric's value in a DSH_EVENT_METRICS row.
inline std::optional<double> find_metric(const dsh_event& row, std::string_view name) {
  for (uint64_t i = 0; i < row.metric_count; ++i) {
    if (name == row.metric_names[i]) return row.metric_values[i];
  }
  return std::nullopt;
}

template <class Derived>
inline constexpr dsh_plugin kPluginTable{
    .size = DSH_PLUGIN_SIZE,
    .create =
        [](const dsh_host* table, void** self) {
          const Host host(table);
          return host.guard([&] { *self = static_cast<Plugin*>(new Derived(host)); });
        },
    .destroy = [](void* self) { delete static_cast<Plugin*>(self); },
    .get_interface = [](void* self,
                        const char* id) { return static_cast<Plugin*>(self)->find_interface(id); }};

}  // namespace dshost

// Exports a class derived from dshost::Plugin, with its manifest as JSON.
#define DSHOST_PLUGIN(Class, ...)                      \
  DSH_ENTRY { return &::dshost::kPluginTable<Class>; } \
  DSH_MANIFEST_TEXT(#__VA_ARGS__)
