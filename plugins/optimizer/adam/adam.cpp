#include "adam.hpp"

DSHOST_PLUGIN(FusedAdam<Decay::kInGradient>, {
  "name": "adam", "kind": "optimizer", "help": "Adam, fused; weight decay is added to the gradient",
  "options": [
    {"name": "weight-decay", "type": "float", "default": 0, "min": 0,
     "help": "Weight decay as an L2 penalty, which is added to the gradient"},
    {"name": "beta1", "type": "float", "default": 0.9, "min": 0, "max": 0.999999999,
     "help": "The decay of the running mean of the gradient"},
    {"name": "beta2", "type": "float", "default": 0.999, "min": 0, "max": 0.999999999,
     "help": "The decay of the running mean of the squared gradient"},
    {"name": "eps", "type": "float", "default": 1e-8, "min": 0,
     "help": "Added to the denominator for numerical stability"}
  ]
});
