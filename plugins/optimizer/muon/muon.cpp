// Muon (Jordan et al., 2024) for the hidden matrices, and AdamW for all other parameters.
#include <dshost/whole_parameters.h>

#include <unordered_map>

#include "../adam/adam.hpp"
#include "matrix.hpp"
#include "rules.hpp"
#include "team.hpp"

namespace muon {
namespace {

class Muon : public dshost::Optimizer {
 public:
  explicit Muon(dshost::Host host)
      : Optimizer(host),
        adamw_(host),
        adamw_ratio_(host.option<double>("adamw-lr-ratio")),
        decay_(host.option<double>("weight-decay")) {
    // Muon's matrices leave the second at zero. So the names are not AdamW's, which must not resume
    // from such a state.
    add_slot("momentum");
    add_slot("mean_square");
    obey_skip();
    promise(DSH_PROMISE_REPLAYABLE);
    if (static_cast<const dsh_optimizer*>(adamw_.find_interface(DSH_OPTIMIZER))->fuses != 0) fuse();
  }

  const void* find_interface(std::string_view id) override {
    static constexpr dsh_whole_parameters kTable{.size = DSH_WHOLE_PARAMETERS_SIZE,
                                                 .start = forward<&Muon::start>,
                                                 .finish_update = forward<&Muon::finish_update>};
    return id == DSH_WHOLE_PARAMETERS ? &kTable : Optimizer::find_interface(id);
  }

  void update(const dshost::Update& update) override {
    const at::AutoDispatchBelowADInplaceOrView outside_autograd;
    make_matrices_due(update);
    update_the_rest(update);
  }

 private:
  void start(const dsh_parameter* const* list, uint64_t count, int32_t diverges) {
    const Parameters parameters(list, count);
    const Rules rules(host().option<std::optional<std::string>>("adamw-for"), parameters);
    const Settings settings{
        .momentum = host().option<double>("momentum"),
        .nesterov = host().option<bool>("nesterov"),
        .matches_adamw = host().option<std::string>("adjust-lr") == "match_rms_adamw"};
    for (const dsh_parameter* parameter : parameters) {
      if (parameter->trained == 0 || !rules.takes_muon(*parameter)) continue;
      if (parameter->slice != nullptr) matrix_index_[parameter->slice->values] = matrices_.size();
      matrices_.emplace_back(*parameter, settings);
    }
    report(rules, parameters);
    team_.emplace(dshost::Group(host()), at::Device(run().device), matrices_, diverges != 0,
                  host().option<int64_t>("ns-steps"));
  }

  void report(const Rules& rules, Parameters parameters) const {
    const auto amount = [&](bool of_muon) {
      int64_t tensors = 0;
      int64_t elements = 0;
      for (const dsh_parameter* parameter : parameters) {
        if (parameter->trained == 0 || rules.takes_muon(*parameter) != of_muon) continue;
        ++tensors;
        elements += elements_of(*parameter);
        host().debug(c10::str(parameter->names[0], " takes ", of_muon ? "Muon" : "AdamW"));
      }
      return c10::str(elements, " parameters in ", tensors, tensors == 1 ? " tensor" : " tensors");
    };
    host().info(c10::str("Muon updates ", amount(true), ", and AdamW ", amount(false)));
  }

  Matrix* matrix_of(const at::Tensor& values) {
    const auto found = matrix_index_.find(dshost::lend(values));
    return found != matrix_index_.end() ? &matrices_[found->second] : nullptr;
  }

  void make_matrices_due(const dshost::Update& update) {
    if (std::ranges::none_of(update.values,
                             [&](const at::Tensor& values) { return matrix_of(values); })) {
      return;
    }
    Operands operands{.rate = update.device_rate,
                      .correction = update.correction.value_or(at::Tensor()),
                      .clip = update.clip.value_or(at::Tensor())};
    if (update.skip) {
      operands.is_skipped = update.skip->eq(1);
      operands.rate = operands.rate.masked_fill(operands.is_skipped, 0);
    }
    if (update.decay && decay_ != 0) operands.kept = operands.rate.mul(-decay_).add_(1);
    for (size_t i = 0; i < update.values.size(); ++i) {
      Matrix* matrix = matrix_of(update.values[i]);
      if (matrix == nullptr) continue;
      operands.values = update.values[i];
      operands.gradient = update.gradients[i];
      operands.momentum = update.slots[0][i];
      if (!update.copies.empty()) operands.copy = update.copies[i];
      matrix->make_due(operands);
    }
  }

  void update_the_rest(const dshost::Update& update) {
    const auto without_matrices = [&](const std::vector<at::Tensor>& tensors) {
      std::vector<at::Tensor> rest;
      for (size_t i = 0; i < tensors.size(); ++i) {
        if (matrix_of(update.values[i]) == nullptr) rest.push_back(tensors[i]);
      }
      return rest;
    };
    dshost::Update rest = update;
    for (std::vector<at::Tensor>* tensors :
         {&rest.values, &rest.gradients, &rest.slots.front(), &rest.slots.back(),
          &rest.device_numbers, &rest.copies}) {
      *tensors = without_matrices(*tensors);
    }
    if (rest.values.empty()) return;
    rest.rate *= adamw_ratio_;
    rest.device_rate = rest.device_rate.mul(adamw_ratio_);
    adamw_.update(rest);
  }

  void finish_update() {
    const at::AutoDispatchBelowADInplaceOrView outside_autograd;
    if (team_) team_->update();
  }

  FusedAdam<Decay::kDecoupled> adamw_;
  double adamw_ratio_;
  double decay_;
  std::vector<Matrix> matrices_;
  std::unordered_map<const dsh_tensor*, size_t> matrix_index_;  // by this rank's slice
  std::optional<Team> team_;
};

}  // namespace
}  // namespace muon

DSHOST_PLUGIN(muon::Muon, {
  "name": "muon", "kind": "optimizer",
  "help": "Muon for hidden matrices; AdamW for embeddings, the head and vectors",
  "options": [
    {"name": "weight-decay", "type": "float", "default": 0.01, "min": 0,
     "help": "Decoupled weight decay, for both Muon's and AdamW's parameters"},
    {"name": "momentum", "type": "float", "default": 0.95, "min": 0, "max": 0.999999999,
     "help": "Muon's momentum factor"},
    {"name": "nesterov", "type": "bool", "default": true, "help": "Use Nesterov momentum in Muon"},
    {"name": "ns-steps", "type": "int", "default": 5, "min": 1, "max": 99,
     "help": "Newton-Schulz iterations that orthogonalise each update"},
    {"name": "adjust-lr", "type": "choice", "choices": ["original", "match_rms_adamw"],
     "default": "match_rms_adamw",
     "help": "How a matrix's shape scales its learning rate; match_rms_adamw suits AdamW's rates"},
    {"name": "adamw-for", "type": "string",
     "help": "Patterns of matrices that AdamW updates instead; by default embeddings and heads"},
    {"name": "adamw-lr-ratio", "type": "float", "default": 1, "min": 0,
     "help": "AdamW's learning rate, as a multiple of --optim.lr"},
    {"name": "beta1", "type": "float", "default": 0.9, "min": 0, "max": 0.999999999,
     "help": "AdamW's decay of the running mean of the gradient"},
    {"name": "beta2", "type": "float", "default": 0.999, "min": 0, "max": 0.999999999,
     "help": "AdamW's decay of the running mean of the squared gradient"},
    {"name": "eps", "type": "float", "default": 1e-8, "min": 0,
     "help": "Added to AdamW's denominator for numerical stability"}
  ]
});
