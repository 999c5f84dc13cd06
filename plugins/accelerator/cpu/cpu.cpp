// The CPU: Gloo between ranks, and the faster library for matrix products.
#include <ATen/Version.h>

#include <cstdlib>
#include <dshost/sdk/accelerator.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include "allocator.hpp"
#include "onednn_products.hpp"
#include "route.hpp"
#include "sgemm.hpp"

namespace {

// LibTorch's MKL does not use AVX-512 on AMD's processors, and oneDNN does. The choice rests on the
// processor's identity, never on a timing, so that a run rounds the same way every time.
bool onednn_is_faster() { return __builtin_cpu_is("amd") && __builtin_cpu_supports("avx512f"); }

class Cpu : public dshost::Accelerator {
 public:
  explicit Cpu(dshost::Host host) : Accelerator(host) {
    if (host.option<bool>("keep-memory")) cpu::keep_freed_memory();

    std::string kernels = std::string(__builtin_cpu_is("amd") ? "AMD " : "") +
                          at::get_cpu_capability() + ", matrix products by ";
    const auto matmul = host.option<std::string>("matmul");
    if (matmul == "onednn" || (matmul == "auto" && onednn_is_faster())) {
      routing_ = cpu::route_products_to_onednn();
      kernels += "oneDNN " + cpu::onednn_version();
    } else {
      kernels += "LibTorch";
    }
    describe("cpu", kernels);
  }

 private:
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
};

}  // namespace

DSHOST_PLUGIN(Cpu, {
  "name": "cpu", "kind": "accelerator", "help": "The processor, with Gloo between ranks",
  "options": [
    {"name": "matmul", "type": "choice", "choices": ["auto", "onednn", "libtorch"],
     "default": "auto", "help": "The library for fp32 matrix products; auto goes by the processor"},
    {"name": "keep-memory", "type": "bool", "default": true,
     "help": "Keep freed memory for the next step"}
  ]
});
