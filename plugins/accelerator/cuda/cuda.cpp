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

namespace {

at::Device device_of(const dsh_run& run, bool shares) {
  const int visible = static_cast<uint8_t>(c10::cuda::device_count_ensure_non_zero());
  // A scheduler may show each rank only its own GPU.
  const int index = shares || visible == 1 ? run.local_rank % visible : run.local_rank;
  if (index >= visible) {
    throw dshost::UsageError(
        c10::str("this node has ", run.local_size, " ranks but ", visible,
                 " visible GPUs; see --devices, --cuda.share and CUDA_VISIBLE_DEVICES"));
  }
  return {at::kCUDA, static_cast<c10::DeviceIndex>(index)};
}

// This must come before the first cuBLAS handle.
void choose_deterministic_kernels() {
  setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8", /*overwrite=*/0);
  at::globalContext().setDeterministicAlgorithms(true, /*warn_only=*/false);
  at::globalContext().setDeterministicCuDNN(true);
  // That mode would also fill every new tensor with NaN, which costs time and decides nothing.
  at::globalContext().setDeterministicFillUninitializedMemory(false);
}

// LibTorch reads these when a group is made.
void set_nccl_environment(bool single_node) {
  // NCCL would otherwise listen on the first outward interface.
  if (single_node) setenv("NCCL_SOCKET_IFNAME", "lo", /*overwrite=*/0);
  // On a timeout or an error, end the process with the collective still pending. To abort it first,
  // as torchrun asks, would let the loop run on with half-summed gradients, and perhaps save.
  setenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", "3", /*overwrite=*/1);
  // The watchdog sleeps four times this long before it acts: by default, for a minute.
  setenv("TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC", "500", /*overwrite=*/0);
}

class Cuda : public dshost::Accelerator {
 public:
  explicit Cuda(dshost::Host host)
      : Accelerator(host), shares_(host.option<bool>("share")), device_(device_of(run(), shares_)) {
    const bool deterministic = host.option<bool>("deterministic");
    if (deterministic) choose_deterministic_kernels();
    at::globalContext().lazyInitDevice(at::kCUDA);
    c10::cuda::set_device(device_.index());
    if (const auto fraction = host.option<std::optional<double>>("memory-fraction")) {
      c10::cuda::CUDACachingAllocator::setMemoryFraction(*fraction, device_.index());
    }

    const bool tf32 = host.option<bool>("tf32");
    at::globalContext().setAllowTF32CuBLAS(tf32);
    at::globalContext().setAllowTF32CuDNN(tf32);
    describe(device_.str(), c10::str(at::cuda::getCurrentDeviceProperties()->name, ", CUDA ",
                                     at::detail::getCUDAHooks().versionCUDART(),
                                     tf32 ? ", TF32" : "", deterministic ? ", deterministic" : "",
                                     shares_ && run().world_size > 1 ? ", Gloo" : ""));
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

 private:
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
  std::vector<Backend> nccl_groups_;
};

}  // namespace

DSHOST_PLUGIN(Cuda, {
  "name": "cuda", "kind": "accelerator", "help": "NVIDIA GPUs, with NCCL between ranks",
  "options": [
    {"name": "share", "type": "bool", "default": false,
     "help": "Let several ranks share a GPU, and talk through Gloo"},
    {"name": "memory-fraction", "type": "float", "min": 1e-6, "max": 1,
     "help": "The most of its GPU's memory that a rank may take"},
    {"name": "deterministic", "type": "bool", "default": false,
     "help": "Use only kernels that round alike every time, which an exact resume needs"},
    {"name": "tf32", "type": "bool", "default": false, "alters-result": true,
     "help": "Let fp32 products and convolutions round their inputs to TF32"}
  ]
});
