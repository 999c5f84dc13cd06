// The CPU: shared memory or Gloo between ranks, and faster kernels than LibTorch's.
#include <ATen/Version.h>

#include <cstdlib>
#include <dshost/sdk/accelerator.hpp>
#include <optional>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include "allocator.hpp"
#include "choice.hpp"
#include "route.hpp"
#include "shared_memory/group.hpp"

namespace {

using cpu::shared_memory::Wish;

class Cpu : public dshost::Accelerator {
 public:
  explicit Cpu(dshost::Host host) : Accelerator(host) {
    if (host.option<bool>("keep-memory")) cpu::keep_freed_memory();

    const cpu::Choice choice = cpu::choose_kernels(host);
    routing_ = cpu::replace_operators(choice);
    describe("cpu", at::get_cpu_capability() + cpu::describe_kernels(choice));
  }

  const void* find_interface(std::string_view id) override {
    const void* inherited = Accelerator::find_interface(id);
    if (id != DSH_ACCELERATOR) return inherited;
    table_ = *static_cast<const dsh_accelerator*>(inherited);
    connect_gloo_ = std::exchange(table_.connect, forward<&Cpu::connect_ranks>);
    return &table_;
  }

 private:
  [[nodiscard]] Wish wish_to_share_memory() const {
    const auto choice = host().option<std::string>("collectives");
    if (choice == "gloo") return Wish::kNever;
    return choice == "auto" ? Wish::kIfPossible : Wish::kAlways;
  }

  void connect_ranks(const dsh_rendezvous* rendezvous, const dsh_group** group) {
    const dsh_group* gloo = nullptr;
    host().check(connect_gloo_(static_cast<Plugin*>(this), rendezvous, &gloo));
    const int32_t first_on_node = rendezvous->single_node != 0 ? 0 : run().rank - run().local_rank;
    const cpu::shared_memory::Attendee self{run().rank, first_on_node, wish_to_share_memory()};
    const std::chrono::duration<double> timeout(rendezvous->timeout_seconds);
    *group = group_.emplace(host(), gloo, self, timeout).table();
  }

  Backend make_backend(const Meeting& meeting) override {
    using Gloo = c10d::ProcessGroupGloo;
    const bool named = !meeting.single_node && std::getenv("GLOO_SOCKET_IFNAME") != nullptr;
    auto options = named ? Gloo::Options::create_default(meeting.timeout)
                         : Gloo::Options::create(meeting.timeout);
    if (!named) {
      options->devices.push_back(Gloo::createDeviceForHostname(
          meeting.single_node ? "127.0.0.1" : cpu::own_address_towards(meeting.host)));
    }
    return c10::make_intrusive<Gloo>(meeting.store, meeting.rank, meeting.size, options);
  }

  std::shared_ptr<void> routing_;
  dsh_accelerator table_{};
  decltype(dsh_accelerator::connect) connect_gloo_ = nullptr;
  std::optional<cpu::shared_memory::Group> group_;
};

}  // namespace

DSHOST_PLUGIN(Cpu, {
  "name": "cpu", "kind": "accelerator", "device": "cpu",
  "help": "The CPU, with shared memory or Gloo between ranks",
  "options": [
    {"name": "kernels", "type": "choice", "choices": ["auto", "avx2", "avx512", "libtorch"],
     "default": "auto",
     "help": "The instruction set for dshost's CPU kernels; libtorch uses LibTorch's instead"},
    {"name": "matmul", "type": "choice", "choices": ["auto", "dshost", "onednn", "libtorch"],
     "default": "auto",
     "help": "The library for matrix multiplication; auto chooses by the processor"},
    {"name": "collectives", "type": "choice", "choices": ["auto", "shared-memory", "gloo"],
     "default": "auto",
     "help": "How ranks exchange tensors; auto is shared memory within a node, else Gloo"},
    {"name": "keep-memory", "type": "bool", "default": true,
     "help": "Keep freed memory for the next step, which is faster than returning it"}
  ]
});
