// The base of an accelerator whose collectives are a c10d back end.
#pragma once

#include <dshost/accelerator.h>

#include <chrono>
#include <dshost/sdk/c10d_group.hpp>
#include <dshost/sdk/plugin.hpp>
#include <dshost/sdk/roll_call.hpp>
#include <optional>
#include <string>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>
#include <vector>

namespace dshost {

class Accelerator : public Plugin {
 public:
  using Plugin::Plugin;

  const void* find_interface(std::string_view id) override {
    static constexpr dsh_accelerator kTable{
        .size = DSH_ACCELERATOR_SIZE,
        .device = [](void* self) { return as<Accelerator>(self).device_.c_str(); },
        .kernels = [](void* self) { return as<Accelerator>(self).kernels_.c_str(); },
        .connect = forward<&Accelerator::connect>,
        .synchronize = forward<&Accelerator::synchronize>,
        .source_of_inexactness =
            [](void* self, uint64_t index) {
              auto& plugin = as<Accelerator>(self);
              plugin.inexact_ = plugin.sources_of_inexactness();
              return index < plugin.inexact_.size() ? plugin.inexact_[index].c_str() : nullptr;
            }};
    return id == DSH_ACCELERATOR ? &kTable : Plugin::find_interface(id);
  }

 protected:
  using Backend = C10dGroup::Backend;

  // One group's meeting.
  struct Meeting {
    C10dGroup::Store store;
    int rank;
    int size;
    std::chrono::milliseconds timeout;
    std::string host;  // of the store
    bool single_node;
  };

  // Call it from the constructor; dsh_accelerator says what the two mean.
  void describe(std::string device, std::string kernels) {
    device_ = std::move(device);
    kernels_ = std::move(kernels);
  }

  virtual Backend make_backend(const Meeting& meeting) = 0;
  virtual void synchronize() {}
  // The operations or options that have made results differ from one run to the next.
  virtual std::vector<std::string> sources_of_inexactness() { return {}; }

 private:
  static C10dGroup::Store open_store(const dsh_rendezvous& rendezvous,
                                     std::chrono::milliseconds timeout) {
    c10d::TCPStoreOptions options{.port = static_cast<uint16_t>(rendezvous.port),
                                  .isServer = rendezvous.serves != 0,
                                  .waitWorkers = false,
                                  .timeout = timeout};
    // Left to itself, the store would listen on every interface.
    if (options.isServer) options.masterListenFd = rendezvous.listen_fd;
    try {
      return c10::make_intrusive<c10d::TCPStore>(rendezvous.host, options);
    } catch (const c10::DistNetworkError& error) {
      if (options.isServer) throw;
      throw std::runtime_error(c10::str("cannot connect to rank 0 at ", rendezvous.host, ":",
                                        rendezvous.port, ": ", error.what_without_backtrace()));
    }
  }

  void connect(const dsh_rendezvous* rendezvous, const dsh_group** group) {
    const Meeting world{.timeout = std::chrono::ceil<std::chrono::milliseconds>(
                            std::chrono::duration<double>(rendezvous->timeout_seconds)),
                        .host = rendezvous->host,
                        .single_node = rendezvous->single_node != 0};
    RollCall roll_call(open_store(*rendezvous, world.timeout), world.timeout);
    group_.emplace(
        host(), roll_call.attend(run().rank, run().world_size), run().rank, run().world_size,
        [this, world](const C10dGroup::Store& store, int rank, int size) {
          return make_backend({store, rank, size, world.timeout, world.host, world.single_node});
        });
    *group = group_->table();
  }

  std::string device_;
  std::string kernels_;
  std::vector<std::string> inexact_;
  std::optional<C10dGroup> group_;
};

}  // namespace dshost
