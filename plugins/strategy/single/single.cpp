#include <dshost/sdk/strategy.hpp>

DSHOST_PLUGIN(dshost::ReplicatedStrategy, {
  "name": "single", "kind": "strategy", "ranks": "one", "help": "Trains on one device"
});
