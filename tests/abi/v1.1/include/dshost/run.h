/* The run as a service: where it stands, and what a plugin may ask of it. */
#ifndef DSHOST_RUN_H
#define DSHOST_RUN_H

#include <dshost/plugin.h>

#define DSH_RUN "dshost.run/1"

enum { DSH_FIT = 0, DSH_VALIDATE = 1, DSH_TEST = 2, DSH_PREDICT = 3 };

/* A split's metrics begin with train/, val/, test/ or predict/. */
enum { DSH_SPLIT_TRAIN = 0, DSH_SPLIT_VAL = 1, DSH_SPLIT_TEST = 2, DSH_SPLIT_PREDICT = 3 };

/* Requests, as bits. They take effect at a step boundary: once a step, any validation and epoch end
 * that follow it, and every callback have run. */
enum {
  DSH_REQUEST_SAVE = 1 << 0,       /* a periodic checkpoint */
  DSH_REQUEST_SAVE_BEST = 1 << 1,  /* a checkpoint of the weights that were just scored */
  DSH_REQUEST_SAVE_FINAL = 1 << 2, /* a checkpoint when the run finishes */
  DSH_REQUEST_SUSPEND = 1 << 3,    /* save everything and exit 75 */
  DSH_REQUEST_FINISH = 1 << 4,     /* end early, as a success */
  DSH_REQUEST_END_EPOCH = 1 << 5,  /* skip the rest of this epoch */
  DSH_REQUEST_VALIDATE = 1 << 6,
  /* With a save request: save only the weights, unless another request needs everything. */
  DSH_REQUEST_WEIGHTS_ONLY = 1 << 7
};

enum {
  /* Only this rank may be asking (a clock, a file). The request travels with the next step's
   * gradients and acts on all ranks after that step, or the next if steps are checked late. */
  DSH_FROM_THIS_RANK = 0,
  /* Every rank makes the same request now (from step counts or reduced metrics), so it acts at the
   * coming boundary. If one does not, the ranks deadlock until --timeout. */
  DSH_FROM_ALL_RANKS = 1
};

/* How far the run has come. It is the same on all ranks; read it on [main]. */
typedef struct dsh_progress {
  uint32_t size;
  int64_t step;            /* updates done */
  int64_t epoch;           /* epochs completed */
  int64_t samples;         /* training samples consumed by all ranks */
  int64_t epoch_step;      /* steps tried in this epoch */
  int64_t steps_per_epoch; /* 0 if unknown */
  int64_t planned_steps;   /* the step at which the run should end, 0 if unknown */
} dsh_progress;
#define DSH_PROGRESS_SIZE DSH_SIZE_TO(dsh_progress, planned_steps)

/* Its strings and `progress` live as long as the table. */
typedef struct dsh_run dsh_run;
struct dsh_run {
  uint32_t size;
  int32_t command; /* DSH_FIT, ... */
  int32_t rank;
  int32_t world_size;
  int32_t local_rank;
  int32_t local_size;
  uint64_t seed;
  const char* directory; /* where to write; absolute, and it exists */
  const char* device; /* as LibTorch names it: "cpu", "cuda:1". NULL in an accelerator's create */
  const dsh_progress* progress;

  /* [main] for DSH_FROM_ALL_RANKS, [any] for DSH_FROM_THIS_RANK. Unknown bits are ignored. */
  void (*request)(const dsh_run* run, uint32_t requests, int32_t from);

  /* [main] Adds to a metric of the next row: the evaluation's if one is under way, else the
   * training row. The row holds the sum of sums over the sum of weights, across ranks. */
  dsh_error* (*log_metric)(const dsh_run* run, const char* name, double sum, double weight);

  /* [main] A metric's latest value, alike on all ranks. Returns 0 if it has none yet. */
  int32_t (*last_metric)(const dsh_run* run, const char* name, double* value);

  /* [main] [collective] Replaces each value with its sum over ranks. */
  dsh_error* (*sum_over_ranks)(const dsh_run* run, double* values, uint64_t count);

  /* [any] The number of the first signal that asked this node's ranks to stop, or 0. */
  int32_t (*stop_signal)(const dsh_run* run);
};
#define DSH_RUN_SIZE DSH_SIZE_TO(dsh_run, stop_signal)

#endif
