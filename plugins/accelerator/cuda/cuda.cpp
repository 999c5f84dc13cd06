// NVIDIA GPUs: one a rank with NCCL between them, or shared among ranks that talk through Gloo.
#include <ATen/Context.h>
#include <ATen/cuda/CUDAContextLight.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAFunctions.h>

#include <cstdlib>
#include <dshost/sdk/accelerator.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>
#include <vector>

#include "exact/attention.hpp"
#include "exact/determinism.hpp"
#include "exact/nvrtc_builtins.hpp"
#include "graph.hpp"
#include "isolation.hpp"
#include "operators/operators.hpp"

struct dsh_graph : gpu::Graph {
  using Graph::Graph;
};

namespace {

// The host has seen to it that they suffice. A scheduler may show each task only its own.
at::Device device_of(const dshost::Host& host, const dsh_run& run) {
  const int visible = static_cast<uint8_t>(c10::cuda::device_count_ensure_non_zero());
  const int index = host.option<std::optional<int>>("index").value_or(run.local_rank % visible);
  return {at::kCUDA, static_cast<c10::DeviceIndex>(index)};
}

bool fuses_kernels(const dshost::Host& host) {
  return host.option<std::string>("kernels") == "fused" &&
         at::cuda::getCurrentDeviceProperties()->major >= 8;
}

// Captured collectives have not been tested between different GPUs.
bool replays_by_default(const dshost::Host& host, const dsh_run& run) {
  return host.option<std::optional<bool>>("graphs").value_or(run.world_size == 1);
}

// LibTorch reads these when a group is made.
void set_nccl_environment(bool single_node) {
  // NCCL would otherwise listen on the first outward interface.
  if (single_node) setenv("NCCL_SOCKET_IFNAME", "lo", /*overwrite=*/0);
  // A rank whose batch has an odd shape sums eagerly while the others replay, so a graph's
  // collectives must use no buffers that only they have registered.
  setenv("NCCL_GRAPH_REGISTER", "0", /*overwrite=*/0);
  // On a timeout or an error, end the process with the collective still pending. To abort it first,
  // as torchrun asks, would let the loop run on with half-summed gradients, and perhaps save.
  setenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", "3", /*overwrite=*/1);
  // The watchdog sleeps four times this long before it acts: by default, for a minute.
  setenv("TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC", "500", /*overwrite=*/0);
}

class Cuda : public dshost::Accelerator {
 public:
  explicit Cuda(dshost::Host host)
      : Accelerator(host), shares_(host.option<bool>("share")), device_(device_of(host, run())) {
    if (host.option<bool>("deterministic")) determinism_.emplace(host);
    at::globalContext().lazyInitDevice(at::kCUDA);
    c10::cuda::set_device(device_.index());
    // The default stream cannot be captured, and autograd's nodes keep the one of their birth.
    c10::cuda::setCurrentCUDAStream(c10::cuda::getStreamFromPool());
    if (memory_share_) {
      c10::cuda::CUDACachingAllocator::setMemoryFraction(*memory_share_, device_.index());
    }

    gpu::preload_nvrtc_builtins();
    if (fuses_kernels(host)) {
      operators_ = gpu::replace_operators(at::kCUDA);
      attention_ = gpu::add_attention(determinism_.has_value());
    }
    const bool tf32 = host.option<bool>("tf32");
    at::globalContext().setAllowTF32CuBLAS(tf32);
    at::globalContext().setAllowTF32CuDNN(tf32);
    describe(device_.str(),
             c10::str(at::cuda::getCurrentDeviceProperties()->name, ", CUDA ",
                      at::detail::getCUDAHooks().versionCUDART(), tf32 ? ", TF32" : "",
                      determinism_ ? ", deterministic" : "", operators_ ? ", fused kernels" : "",
                      uses_gloo() ? ", Gloo" : ""));
  }
  Cuda(const Cuda&) = delete;
  Cuda& operator=(const Cuda&) = delete;

  // Only a run that has succeeded gets here, on every rank.
  ~Cuda() override {
    for (const Backend& backend : nccl_groups_) {
      try {
        backend->shutdown();
      } catch (const std::exception& error) {
        host().warn(std::string("NCCL did not shut down: ") + error.what());
      }
    }
  }

  const void* find_interface(std::string_view id) override {
    // Gloo sums on the host, which a graph cannot hold.
    return id == DSH_GRAPHS && !uses_gloo() ? &graphs_ : Accelerator::find_interface(id);
  }

 private:
  [[nodiscard]] bool uses_gloo() const { return shares_ && run().world_size > 1; }

  void capture(uint64_t spare_bytes, dsh_error* (*queue)(void*), void* context, dsh_graph** graph) {
    gpu::require_room_for_a_graph(device_.index(), memory_share_.value_or(1), spare_bytes);
    *graph = new dsh_graph(graph_memory_, [&] { host().check(queue(context)); });
  }

  void replay(dsh_graph* graph) { graph->replay(); }

  std::vector<std::string> sources_of_inexactness() override {
    if (determinism_) return determinism_->inexact_operations();
    return {"--cuda.deterministic=false"};
  }

  Backend make_backend(const Meeting& meeting) override {
    return shares_ ? make_gloo(meeting) : nccl_groups_.emplace_back(make_nccl(meeting));
  }

  // NCCL refuses two ranks on one GPU. Gloo stages their tensors in pinned memory.
  static Backend make_gloo(const Meeting& meeting) {
    using Gloo = c10d::ProcessGroupGloo;
    auto options = meeting.single_node ? Gloo::Options::create(meeting.timeout)
                                       : Gloo::Options::create_default(meeting.timeout);
    if (meeting.single_node) options->devices.push_back(Gloo::createDeviceForHostname("127.0.0.1"));
    return c10::make_intrusive<Gloo>(meeting.store, meeting.rank, meeting.size, options);
  }

  [[nodiscard]] Backend make_nccl(const Meeting& meeting) const {
    set_nccl_environment(meeting.single_node);
    if (gpu::route_around_isolation(run().local_size) && run().rank == 0) {
      host().warn(
          "the ranks of this node may not open each other's GPUs, so NCCL goes through CPU memory, "
          "which is slower; under SLURM, pass --gpu-bind=none to srun");
    }
    // Collectives have a stream of their own, which must not queue behind backward's kernels.
    auto options = c10d::ProcessGroupNCCL::Options::create(/*is_high_priority_stream=*/true);
    options->timeout = meeting.timeout;
    options->group_name = std::to_string(nccl_groups_.size());
    return c10::make_intrusive<c10d::ProcessGroupNCCL>(meeting.store, meeting.rank, meeting.size,
                                                       options);
  }

  void synchronize() override { c10::cuda::device_synchronize(); }

  bool shares_;
  at::Device device_;
  std::optional<double> memory_share_ = host().option<std::optional<double>>("memory-fraction");
  std::optional<gpu::Determinism> determinism_;
  std::shared_ptr<void> operators_;
  std::shared_ptr<void> attention_;
  std::vector<Backend> nccl_groups_;
  at::cuda::MempoolId_t graph_memory_ = at::cuda::graph_pool_handle();
  dsh_graphs graphs_{.size = DSH_GRAPHS_SIZE,
                     .by_default = replays_by_default(host(), run()) ? 1 : 0,
                     .capture = forward<&Cuda::capture>,
                     .replay = forward<&Cuda::replay>,
                     .release = [](void* /*self*/, dsh_graph* graph) { delete graph; }};
};

}  // namespace

DSHOST_PLUGIN(Cuda, {
  "name": "cuda", "kind": "accelerator", "device": "cuda",
  "help": "NVIDIA GPUs, with NCCL between ranks",
  "options": [
    {"name": "share", "type": "bool", "default": false,
     "help": "Allow more ranks than GPUs; the ranks then communicate through Gloo, not NCCL"},
    {"name": "index", "type": "int", "min": 0, "max": 127, "per-node": true, "transient": true,
     "help": "The GPU that this process uses, if it is one rank; by default its local rank"},
    {"name": "memory-fraction", "type": "float", "min": 1e-6, "max": 1,
     "help": "The fraction of its GPU's memory that a rank may use; by default all"},
    {"name": "deterministic", "type": "bool", "default": true,
     "help": "Use deterministic kernels, which a bit-identical resume needs"},
    {"name": "kernels", "type": "choice", "choices": ["fused", "libtorch"], "default": "fused",
     "help": "Use dshost's fused kernels, from compute capability 8.0 on, or only LibTorch's"},
    {"name": "graphs", "type": "bool",
     "help": "Let --replay auto capture steps as CUDA graphs; by default only on one rank"},
    {"name": "tf32", "type": "bool", "default": false, "alters-result": true,
     "help": "Let fp32 matrix multiplications and convolutions use TF32"}
  ]
});
