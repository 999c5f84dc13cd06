#include "adam.hpp"

DSHOST_PLUGIN(FusedAdam<Decay::kDecoupled>, {
  "name": "adamw", "kind": "optimizer", "help": "Adam with decoupled weight decay, fused",
  "options": [
    {"name": "weight-decay", "type": "float", "default": 0.01, "min": 0,
     "help": "Decoupled weight decay, as in torch.optim.AdamW"},
    {"name": "beta1", "type": "float", "default": 0.9, "min": 0, "max": 0.999999999,
     "help": "The decay of the running mean of the gradient"},
    {"name": "beta2", "type": "float", "default": 0.999, "min": 0, "max": 0.999999999,
     "help": "The decay of the running mean of the squared gradient"},
    {"name": "eps", "type": "float", "default": 1e-8, "min": 0,
     "help": "Added to the denominator for numerical stability"}
  ]
});
