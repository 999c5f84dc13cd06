// The base of an accelerator whose collectives are a c10d back end.
#pragma once

#include <dshost/accelerator.h>

#include <chrono>
#include <dshost/sdk/plugin.hpp>
#include <dshost/sdk/tensor.hpp>
#include <memory>
#include <string>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>
#include <vector>

struct dsh_work {
  c10::intrusive_ptr<c10d::Work> work;
};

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
        .synchronize = forward<&Accelerator::synchronize>};
    return id == DSH_ACCELERATOR ? &kTable : Plugin::find_interface(id);
  }

 protected:
  using Store = c10::intrusive_ptr<c10d::Store>;
  using Backend = c10::intrusive_ptr<c10d::Backend>;

  // Call it from the constructor; dsh_accelerator says what the two mean.
  void describe(std::string device, std::string kernels) {
    device_ = std::move(device);
    kernels_ = std::move(kernels);
  }

  virtual Backend make_backend(const Store& store, std::chrono::milliseconds timeout,
                               bool single_node) = 0;
  virtual void synchronize() {}

 private:
  struct GroupTable : dsh_group {
    Accelerator* owner;
  };

  template <auto Method, class... Arguments>
  static dsh_error* serve(const dsh_group* group, Arguments... arguments) noexcept {
    Accelerator& owner = *static_cast<const GroupTable*>(group)->owner;
    return owner.host().guard([&] { (owner.*Method)(arguments...); });
  }

  void connect(const dsh_rendezvous* rendezvous, const dsh_group** group) {
    const auto timeout = std::chrono::ceil<std::chrono::milliseconds>(
        std::chrono::duration<double>(rendezvous->timeout_seconds));
    c10d::TCPStoreOptions options{.port = static_cast<uint16_t>(rendezvous->port),
                                  .isServer = rendezvous->serves != 0,
                                  .waitWorkers = false,
                                  .timeout = timeout};
    // Left to itself, the store would listen on every interface.
    if (options.isServer) options.masterListenFd = rendezvous->listen_fd;
    store_ = c10::make_intrusive<c10d::TCPStore>(rendezvous->host, options);
    // A client does one thing at a time, and waiting for mail must not hold up the back end.
    mailbox_ = c10::make_intrusive<c10d::PrefixStore>("mail", store_->clone());
    backend_ = make_backend(c10::make_intrusive<c10d::PrefixStore>("group", store_), timeout,
                            rendezvous->single_node != 0);

    group_ = {{.size = DSH_GROUP_SIZE,
               .rank = run().rank,
               .world_size = run().world_size,
               .sum = serve<&Accelerator::sum>,
               .broadcast = serve<&Accelerator::broadcast>,
               .all_gather = serve<&Accelerator::all_gather>,
               .wait = serve<&Accelerator::wait>,
               .post = serve<&Accelerator::post>,
               .take = serve<&Accelerator::take>},
              this};
    *group = &group_;
  }

  void sum(dsh_tensor* tensor, dsh_work** work) {
    std::vector<at::Tensor> tensors{borrow(tensor)};
    *work = new dsh_work{backend_->allreduce(tensors)};
  }

  void broadcast(dsh_tensor* tensor, int32_t root, dsh_work** work) {
    std::vector<at::Tensor> tensors{borrow(tensor)};
    *work = new dsh_work{backend_->broadcast(tensors, {.rootRank = root})};
  }

  void all_gather(dsh_tensor* all, dsh_tensor* mine, dsh_work** work) {
    std::vector<std::vector<at::Tensor>> outputs{borrow(all).chunk(group_.world_size)};
    std::vector<at::Tensor> inputs{borrow(mine).view(-1)};
    *work = new dsh_work{backend_->allgather(outputs, inputs)};
  }

  void wait(dsh_work* work) { std::unique_ptr<dsh_work>(work)->work->wait(); }

  void post(const char* key, const void* data, uint64_t length) {
    const auto* bytes = static_cast<const uint8_t*>(data);
    mailbox_->set(key, std::vector<uint8_t>(bytes, bytes + length));
  }

  void take(const char* key, void (*receive)(void*, const void*, uint64_t), void* context) {
    const std::vector<uint8_t> bytes = mailbox_->get(key);
    mailbox_->deleteKey(key);
    receive(context, bytes.data(), bytes.size());
  }

  std::string device_;
  std::string kernels_;
  Store store_;
  Store mailbox_;
  Backend backend_;
  GroupTable group_{};
};

}  // namespace dshost
