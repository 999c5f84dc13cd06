/* A model: its weights, and the loss of a batch. All functions are [main]. */
#ifndef DSHOST_MODEL_H
#define DSHOST_MODEL_H

#include <dshost/run.h>
#include <dshost/weights.h>

#define DSH_MODEL "dshost.model/1"

typedef struct dsh_weight_spec {
  uint32_t size;
  uint32_t flags;        /* DSH_WEIGHT_* */
  const char* name;      /* as in PyTorch's state_dict */
  dsh_tensor* tensor;    /* declaring the same tensor under a second name ties the two */
  const char* optimizer; /* one of the manifest's "optimizers"; NULL for the first */
  double rate_scale;     /* multiplies the learning rate; 0 means 1 */
  int32_t layer;         /* depth from the input, for --optim.layer-decay */
} dsh_weight_spec;
#define DSH_WEIGHT_SPEC_SIZE DSH_SIZE_TO(dsh_weight_spec, layer)

/* A unit is a part of the model that a strategy may shard, gather and free as one. Weights declared
 * outside any unit, as tied ones must be, form the root unit. */
typedef struct dsh_builder dsh_builder;
struct dsh_builder {
  uint32_t size;
  dsh_error* (*add_weight)(const dsh_builder* builder, const dsh_weight_spec* weight);
  /* Seeds LibTorch's generator for this unit alone. Make its weights next, on the CPU. */
  dsh_error* (*begin_unit)(const dsh_builder* builder, const char* name, int32_t* unit);
  /* [collective] Hands the unit to the strategy, which may at once free most of it. */
  dsh_error* (*end_unit)(const dsh_builder* builder);
};
#define DSH_BUILDER_SIZE DSH_SIZE_TO(dsh_builder, end_unit)

/* The caller sets `size` and zeroes the rest. */
typedef struct dsh_model_traits {
  uint32_t size;
  /* Its steps call collectives, so a rank without samples must run a filler batch. */
  int32_t uses_collectives;
  double weight_per_sample; /* roughly (tokens in a sample); keeps fp16 in range. 0 means 1 */
  double flops_per_weight;  /* forward and backward */
} dsh_model_traits;
#define DSH_MODEL_TRAITS_SIZE DSH_SIZE_TO(dsh_model_traits, flops_per_weight)

/* A one-element tensor, or else `value`. This struct will never grow. */
typedef struct dsh_number {
  dsh_tensor* tensor;
  double value;
} dsh_number;

/* One batch on its way through the model. Autograd and autocast are already set for it. */
typedef struct dsh_step dsh_step;
struct dsh_step {
  uint32_t size;
  int32_t split;
  int32_t pass;   /* which loss to compute, for a model with several; 0 outside training */
  int32_t filler; /* the core discards all effects; add nothing to statistics across ranks */
  uint64_t sample_count;
  const int64_t* keys;
  uint64_t tensor_count;
  const char* const* tensor_names;
  dsh_tensor* const* tensors; /* on the device */

  /* The loss, summed over the batch, and what it was summed over (samples, tokens). Once a batch;
   * required in training. The core runs backward after the step returns, and divides by the weight
   * of all micro-batches on all ranks. */
  dsh_error* (*set_loss)(const dsh_step* step, dsh_tensor* sum, dsh_number weight);
  /* Runs backward now on a further term of the loss sum, which frees its activations. */
  dsh_error* (*backward)(const dsh_step* step, dsh_tensor* sum);
  /* The name gets the split's prefix: "accuracy" becomes "val/accuracy". */
  dsh_error* (*add_metric)(const dsh_step* step, const char* name, dsh_number sum,
                           dsh_number weight);

  /* Results for `predict` and --output: a tensor with a row a sample, or a text a sample. */
  dsh_error* (*output_tensor)(const dsh_step* step, const char* name, dsh_tensor* rows);
  dsh_error* (*output_texts)(const dsh_step* step, const char* name, const char* const* texts);

  /* [collective] Around each use of a unit's weights, with its inputs and then its outputs. The
   * caller owns one reference to each tensor, before and after; entries may be replaced. Uses do
   * not nest. */
  dsh_error* (*enter_unit)(const dsh_step* step, int32_t unit, dsh_tensor** tensors,
                           uint64_t count);
  dsh_error* (*leave_unit)(const dsh_step* step, int32_t unit, dsh_tensor** tensors,
                           uint64_t count);

  /* NULL unless --recompute applies to this batch. Call it just after `enter_unit`: what the unit
   * saves for backward is then dropped, and `replay` is called during backward, on its thread, to
   * repeat the unit's work on the same inputs. `release` ends the context's life, even on error. */
  dsh_error* (*recompute_unit)(const dsh_step* step, dsh_error* (*replay)(void* context),
                               void (*release)(void* context), void* context);

  /* Since 1.1. The updates and the epochs done, as two int64 on the device; the caller releases the
   * tensor. Unlike dsh_progress, it is right in a step that is checked late or replayed. */
  dsh_error* (*clock)(const dsh_step* step, dsh_tensor** clock);

  /* Since 1.1. The named validation or test set that the whole batch is of, or NULL. The loss and
   * the metrics then count twice: as "val/NAME/accuracy", and with all sets as "val/accuracy". */
  const char* source;
};
#define DSH_STEP_SIZE DSH_SIZE_TO(dsh_step, source)

typedef struct dsh_model {
  uint32_t size;
  /* [collective] Declares every weight. Called once, after the data is open. LibTorch's generator
   * is seeded alike on all ranks before `create` and again before this. */
  dsh_error* (*build)(void* self, const dsh_builder* builder, dsh_model_traits* traits);
  /* [collective] if the model uses collectives or the strategy runs in lockstep. */
  dsh_error* (*step)(void* self, const dsh_step* step);
} dsh_model;
#define DSH_MODEL_SIZE DSH_SIZE_TO(dsh_model, step)

#endif
