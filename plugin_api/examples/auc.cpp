// A metric that is no sum over samples: logistic regression of "y" (0 or 1) on "x", which reports
// the area under its ROC curve over the samples of all ranks.
//
//   dshost --tensors.dir DATA --model.inputs 8 ./auc.so
#include <torch/nn/modules/linear.h>

#include <dshost/sdk/group.hpp>
#include <dshost/sdk/model.hpp>

class Auc : public dshost::Model {
 public:
  explicit Auc(dshost::Host host) : Model(host) {
    // A rank that gets no sample still needs a tensor of the right kind to gather.
    on(DSH_EVENT_EVAL_START,
       [this](const dsh_event&) { rows_ = {at::empty({0, 2}, at::Device(run().device))}; });
    on(DSH_EVENT_EVAL_END, [this](const dsh_event& event) { report(event); });
  }

  void build(dshost::Builder& builder) override {
    linear_ = builder.add("linear", torch::nn::Linear(host().option<int64_t>("inputs"), 1));
  }

  void step(const dshost::Step& step) override {
    const at::Tensor scores = linear_(step["x"]).squeeze(1).to(at::kFloat);
    step.output("score", scores);
    if (step.split() == dshost::Split::kPredict) return;

    const at::Tensor labels = step["y"].to(at::kFloat);
    step.loss(at::binary_cross_entropy_with_logits(scores, labels, {}, {}, at::Reduction::Sum),
              step.size());
    // A filler repeats another rank's sample.
    if (!step.training() && !step.filler()) rows_.push_back(at::stack({scores, labels}, 1));
  }

 private:
  void report(const dsh_event& event) const {
    // Flags are alike on all ranks, so either all of them gather or none does.
    if ((event.flags & (DSH_FLAG_SANITY | DSH_FLAG_INTERRUPTED)) != 0) return;
    const at::Tensor all = at::cat(dshost::Group(host()).gather_rows(at::cat(rows_)));
    const at::Tensor scores = all.select(1, 0);
    const at::Tensor is_positive = all.select(1, 1) > 0.5;
    const at::Tensor positives = scores.masked_select(is_positive);
    const at::Tensor negatives = scores.masked_select(~is_positive).msort();
    const int64_t pairs = positives.numel() * negatives.numel();
    if (pairs == 0) return;

    // The share of pairs in which the positive scores higher; a tie counts half.
    const at::Tensor below = at::searchsorted(negatives, positives);
    const at::Tensor up_to = at::searchsorted(negatives, positives, false, /*right=*/true);
    log_metric(event.split == DSH_SPLIT_TEST ? "test/auc" : "val/auc",
               (below + up_to).sum().item<double>() / 2, static_cast<double>(pairs));
  }

  torch::nn::Linear linear_{nullptr};
  std::vector<at::Tensor> rows_;  // a score and a label for each of this rank's samples
};

DSHOST_PLUGIN(Auc, {
  "name": "auc", "kind": "model", "data": "tensors",
  "help": "A binary classifier that reports the area under its ROC curve",
  "options": [{"name": "inputs", "type": "int", "required": true, "min": 1, "help": "Columns of x"}],
  "defaults": {"max-epochs": 10, "optim.lr": 0.01}
});
