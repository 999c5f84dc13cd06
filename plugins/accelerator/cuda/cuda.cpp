// NVIDIA GPUs: one a rank, with NCCL between them.
#include <ATen/Context.h>
#include <ATen/cuda/CUDAContextLight.h>
#include <c10/cuda/CUDAFunctions.h>

#include <cstdlib>
#include <dshost/sdk/accelerator.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>

namespace {

at::Device device_of(const dsh_run& run) {
  const int visible = static_cast<uint8_t>(c10::cuda::device_count_ensure_non_zero());
  // A scheduler may show each rank only its own GPU.
  const int index = visible == 1 ? 0 : run.local_rank;
  if (index >= visible) {
    throw dshost::UsageError(c10::str("this node has ", run.local_size, " ranks but ", visible,
                                      " visible GPUs; see --devices and CUDA_VISIBLE_DEVICES"));
  }
  return {at::kCUDA, static_cast<c10::DeviceIndex>(index)};
}

class Cuda : public dshost::Accelerator {
 public:
  explicit Cuda(dshost::Host host) : Accelerator(host), device_(device_of(run())) {
    const bool deterministic = host.option<bool>("deterministic");
    if (deterministic) {
      setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8", /*overwrite=*/0);  // or cuBLAS is not
      at::globalContext().setDeterministicAlgorithms(true, /*warn_only=*/false);
      at::globalContext().setDeterministicCuDNN(true);
    }
    at::globalContext().lazyInitDevice(at::kCUDA);
    c10::cuda::set_device(device_.index());

    const bool tf32 = host.option<bool>("tf32");
    at::globalContext().setAllowTF32CuBLAS(tf32);
    at::globalContext().setAllowTF32CuDNN(tf32);
    const std::string name = at::cuda::getCurrentDeviceProperties()->name;
    describe(device_.str(),
             name + (tf32 ? ", TF32" : "") + (deterministic ? ", deterministic" : ""));
  }

 private:
  Backend make_backend(const Meeting& meeting) override {
    // NCCL would otherwise listen on the first outward interface.
    if (meeting.single_node) setenv("NCCL_SOCKET_IFNAME", "lo", /*overwrite=*/0);
    auto options = c10d::ProcessGroupNCCL::Options::create();
    options->timeout = meeting.timeout;
    return c10::make_intrusive<c10d::ProcessGroupNCCL>(meeting.store, meeting.rank, meeting.size,
                                                       options);
  }

  void synchronize() override { c10::cuda::device_synchronize(); }

  at::Device device_;
};

}  // namespace

DSHOST_PLUGIN(Cuda, {
  "name": "cuda", "kind": "accelerator", "help": "NVIDIA GPUs, with NCCL between ranks",
  "options": [
    {"name": "deterministic", "type": "bool", "default": false,
     "help": "Use only kernels that round alike every time, which an exact resume needs"},
    {"name": "tf32", "type": "bool", "default": false, "alters-result": true,
     "help": "Let fp32 products and convolutions round their inputs to TF32"}
  ]
});
