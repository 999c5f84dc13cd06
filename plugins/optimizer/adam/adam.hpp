// Adam and AdamW, which differ only in their kernel: whether decay passes through the moments.
#pragma once

#include <ATen/core/LegacyTypeDispatch.h>

#include <dshost/sdk/optimizer.hpp>
#include <vector>

template <class Kernel>
class FusedAdam : public dshost::Optimizer {
 public:
  explicit FusedAdam(dshost::Host host)
      : Optimizer(host),
        beta1_(host.option<double>("beta1")),
        beta2_(host.option<double>("beta2")),
        epsilon_(host.option<double>("eps")),
        decay_(host.option<double>("weight-decay")) {
    add_slot("exp_avg");
    add_slot("exp_avg_sq");
    obey_skip();
  }

  void update(const dshost::Update& update) override {
    const at::AutoDispatchBelowADInplaceOrView outside_autograd;
    if (!number_.defined()) number_ = update.values.front().new_empty({});
    if (number_.is_cpu()) {
      *number_.mutable_data_ptr<float>() = static_cast<float>(update.number);
    } else {
      number_.fill_(update.number);
    }
    numbers_.resize(update.values.size(), number_);
    Kernel::call(update.values, update.gradients, update.slots[0], update.slots[1],
                 /*max_exp_avg_sqs=*/{}, numbers_, update.rate, beta1_, beta2_,
                 update.decay ? decay_ : 0, epsilon_, /*amsgrad=*/false, /*maximize=*/false,
                 /*grad_scale=*/{}, /*found_inf=*/update.skip);
  }

 private:
  double beta1_;
  double beta2_;
  double epsilon_;
  double decay_;
  at::Tensor number_;
  std::vector<at::Tensor> numbers_;  // the same, once for each slice
};
