// As little model as there can be, to measure the runtime: one weight, which is also the loss.
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/_fused_adamw.h>
#include <ATen/ops/zeros.h>
#include <dshost/model.h>

#include <chrono>
#include <dshost/sdk/data.hpp>
#include <dshost/sdk/tensor.hpp>

namespace {

// What any trainer must spend on a step of this model: LibTorch's backward pass and fused AdamW.
double bare_microseconds(int64_t steps) {
  const at::Tensor weight = at::zeros({}).requires_grad_();
  const at::Tensor one = at::zeros({}).add_(1);
  const at::Tensor values = weight.variable_data();
  const at::Tensor mean = at::zeros({});
  const at::Tensor mean_square = at::zeros({});
  const auto start = std::chrono::steady_clock::now();
  for (int64_t step = 0; step < steps; ++step) {
    weight.backward(one);
    const at::AutoDispatchBelowADInplaceOrView outside_autograd;
    at::_fused_adamw_(values, weight.grad(), mean, mean_square, /*max_exp_avg_sqs=*/{}, one,
                      /*lr=*/1e-3, /*beta1=*/0.9, /*beta2=*/0.999, /*weight_decay=*/0.01,
                      /*eps=*/1e-8, /*amsgrad=*/false, /*maximize=*/false);
    weight.mutable_grad().reset();
  }
  const std::chrono::duration<double, std::micro> took = std::chrono::steady_clock::now() - start;
  return took.count() / static_cast<double>(steps);
}

class Empty : public dshost::Data {
 public:
  explicit Empty(dshost::Host host) : Data(host) {
    if (const auto steps = host.option<std::optional<int64_t>>("bare-steps")) {
      host.info(c10::str("backward and update alone: ", bare_microseconds(*steps), " us a step"));
    }
  }

  int64_t open(dshost::Split split) override {
    return split == dshost::Split::kTrain ? int64_t{1} << 30 : 0;
  }

  void load(const dshost::BatchRequest& /*request*/) override {}

  const void* find_interface(std::string_view id) override {
    static constexpr dsh_model kTable{
        .size = DSH_MODEL_SIZE, .build = forward<&Empty::build>, .step = forward<&Empty::step>};
    return id == DSH_MODEL ? &kTable : Data::find_interface(id);
  }

 private:
  void build(const dsh_builder* builder, dsh_model_traits* /*traits*/) {
    const dsh_weight_spec weight{
        .size = DSH_WEIGHT_SPEC_SIZE, .name = "weight", .tensor = dshost::lend(weight_)};
    host().check(builder->add_weight(builder, &weight));
  }

  void step(const dsh_step* step) {
    const dsh_number samples{.value = static_cast<double>(step->sample_count)};
    host().check(step->set_loss(step, dshost::lend(weight_), samples));
  }

  at::Tensor weight_ = at::zeros({}).requires_grad_();
};

}  // namespace

DSHOST_PLUGIN(Empty, {
  "name": "empty", "kind": "model", "help": "One scalar weight and no data, for benchmarks",
  "options": [
    {"name": "bare-steps", "type": "int", "min": 1, "alters-result": false,
     "help": "First time this many steps without dshost's loop, and print the mean"}
  ],
  "defaults": {"batch-size": 1, "max-steps": 100000}
});
