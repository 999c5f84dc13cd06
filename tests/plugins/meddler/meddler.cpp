// A callback without LibTorch that uses the whole of the weights service on the toy model.
#include <dlpack/dlpack.h>
#include <dshost/weights.h>

#include <dshost/sdk/plugin.hpp>
#include <numeric>
#include <span>

namespace {

class Meddler : public dshost::Plugin {
 public:
  explicit Meddler(dshost::Host host)
      : Plugin(host), weights_(&host.service<dsh_weights>(DSH_WEIGHTS)) {
    on(DSH_EVENT_BEFORE_UPDATE, [this](const dsh_event&) { log_gradient_sum("hidden.weight"); });
    on(DSH_EVENT_STEP_END, [this](const dsh_event&) {
      if (run().progress->step != 3) return;
      copy("input.bias", "hidden.bias");
      copy("rare", "input.bias");
    });
  }

 private:
  [[nodiscard]] uint64_t index_of(std::string_view name) const {
    uint64_t index = 0;
    while (index < weights_->count(weights_) && name != weights_->describe(weights_, index)->name) {
      ++index;
    }
    return index;
  }

  void copy(std::string_view from, std::string_view to) const {
    dsh_tensor* tensor = nullptr;
    host().check(weights_->read(weights_, index_of(from), &tensor));
    host().check(weights_->write(weights_, index_of(to), tensor));
    weights_->release(tensor);
  }

  // Of the parts that ranks apply, so under ddp it counts the gradient once a rank.
  void log_gradient_sum(std::string_view name) const {
    dsh_tensor* gradient = nullptr;
    host().check(weights_->gradient(weights_, index_of(name), &gradient));
    double sum = 0;
    if (gradient != nullptr) {
      DLManagedTensor* view = nullptr;
      host().check(weights_->view(weights_, gradient, &view));
      const DLTensor& array = view->dl_tensor;
      const int64_t count =
          std::reduce(array.shape, array.shape + array.ndim, int64_t{1}, std::multiplies());
      for (const float value : std::span(static_cast<const float*>(array.data), count))
        sum += value;
      view->deleter(view);
      weights_->release(gradient);
    }
    host().check(run().sum_over_ranks(&run(), &sum, 1));
    log_metric("gradient_sum", sum);
  }

  const dsh_weights* weights_;
};

}  // namespace

DSHOST_PLUGIN(Meddler, {
  "name": "meddler", "kind": "callback", "help": "Reads a gradient and overwrites weights, for tests"
});
