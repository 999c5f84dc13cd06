#include "graph.hpp"

#include <ATen/core/LegacyTypeDispatch.h>
#include <torch/csrc/inductor/aoti_runner/model_container_runner.h>

#include "unpacked.hpp"

namespace exported {

// LibTorch's own AOTIModelPackageLoader would leave its temporary files behind whenever a run is
// killed.
Graph::Graph(const dshost::Package& package, const GraphSpec& spec, at::Device device)
    : spec_(&spec) {
  const Unpacked files(package, spec.entries);
  const std::filesystem::path library = files.path_of(spec.entries.at(0));
  const auto create =
      torch::inductor::getAOTIModelRunnerRegistry().at(c10::DeviceTypeName(device.type(), true));
  try {
    runner_ = create(library, 1, device.str(), library.parent_path(), /*run_single_threaded=*/true);
  } catch (const c10::Error& error) {
    package.refuse(std::string("cannot be loaded: ") + error.what_without_backtrace() +
                   "\nExport it on a system no newer than this one, and let TMPDIR name a folder "
                   "from which programs may run.");
  }
}

Tensors Graph::run(Tensors inputs) const {
  // The graph holds its own casts and its own backward pass.
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  try {
    return runner_->boxed_run(std::move(inputs));
  } catch (const std::exception&) {
    throw std::runtime_error(
        "the compiled step failed, for the reason printed above; an index out of bounds means a "
        "token or a label that the model does not have");
  }
}

}  // namespace exported
