#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/_fused_sgd.h>

#include <dshost/sdk/optimizer.hpp>

namespace {

class Sgd : public dshost::Optimizer {
 public:
  explicit Sgd(dshost::Host host)
      : Optimizer(host),
        momentum_(host.option<double>("momentum")),
        dampening_(host.option<double>("dampening")),
        decay_(host.option<double>("weight-decay")),
        nesterov_(host.option<bool>("nesterov")) {
    if (nesterov_ && (momentum_ == 0 || dampening_ != 0)) {
      throw dshost::UsageError("--optim.nesterov needs --optim.momentum and no --optim.dampening");
    }
    if (momentum_ != 0) add_slot("momentum_buffer");
    obey_skip();
    // Dampening spares the first update, and the kernel must be told on the host which one that is.
    if (dampening_ == 0) promise(DSH_PROMISE_REPLAYABLE);
  }

  void update(const dshost::Update& update) override {
    const at::AutoDispatchBelowADInplaceOrView outside_autograd;
    const at::TensorList buffers = update.slots.empty() ? at::TensorList() : update.slots[0];
    const bool is_first = dampening_ != 0 && !buffers.empty() && update.number == 1;
    at::_fused_sgd_(update.values, update.gradients, buffers, update.decay ? decay_ : 0, momentum_,
                    update.device_rate, dampening_, nesterov_, /*maximize=*/false, is_first,
                    /*grad_scale=*/{}, /*found_inf=*/update.skip);
  }

 private:
  double momentum_;
  double dampening_;
  double decay_;
  bool nesterov_;
};

}  // namespace

DSHOST_PLUGIN(Sgd, {
  "name": "sgd", "kind": "optimizer", "help": "Stochastic gradient descent, fused",
  "options": [
    {"name": "weight-decay", "type": "float", "default": 0, "min": 0,
     "help": "Weight decay as an L2 penalty, which is added to the gradient"},
    {"name": "momentum", "type": "float", "default": 0, "min": 0, "max": 1,
     "help": "The momentum factor; 0 is off"},
    {"name": "dampening", "type": "float", "default": 0, "min": 0, "max": 1,
     "help": "The fraction of each gradient that is kept out of the momentum"},
    {"name": "nesterov", "type": "bool", "default": false,
     "help": "Use Nesterov momentum; needs --optim.momentum"}
  ]
});
