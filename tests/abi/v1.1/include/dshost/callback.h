/* Events. A plugin of any kind may listen, by offering this interface.
 *
 * Listeners are called on [main]: the model, then the plugins in the order in which they were
 * named, then optimizers, schedules and the accelerator. Every rank gets the same events in the
 * same order, so a listener may call collectives, except in events marked [local].
 *
 *   [LOAD] RUN_START
 *     { EPOCH_START
 *       { STEP_START { AFTER_BACKWARD... BEFORE_UPDATE }... STEP_END [METRICS]
 *         [PUBLISH EVAL_START EVAL_BATCH... EVAL_END METRICS] [EPOCH_END] [SAVE PUBLISH] }... }...
 *   [SAVE] PUBLISH RUN_END
 *
 * A resumed run goes on in the middle: it does not repeat its epoch's EPOCH_START. `validate`,
 * `test` and `predict` run one evaluation between RUN_START and RUN_END, without PUBLISH, and send
 * LOAD to the model alone. So does --init-from, if its weights come with state. The last SAVE goes
 * to the model alone too, and its checkpoint is the file of the final weights.
 */
#ifndef DSHOST_CALLBACK_H
#define DSHOST_CALLBACK_H

#include <dshost/checkpoints.h>
#include <dshost/run.h>

#define DSH_CALLBACK "dshost.callback/1"

enum {
  DSH_EVENT_RUN_START = 0,
  DSH_EVENT_RUN_END = 1, /* checkpoints are on disk and summary.json is written */
  DSH_EVENT_EPOCH_START = 2,
  DSH_EVENT_EPOCH_END = 3, /* progress->epoch already counts it */
  DSH_EVENT_STEP_START = 4,
  DSH_EVENT_AFTER_BACKWARD = 5, /* [local] a micro-batch is done; reductions may be under way */
  DSH_EVENT_BEFORE_UPDATE = 6,  /* gradients are reduced, unscaled and finite, not yet clipped */
  DSH_EVENT_STEP_END = 7,       /* progress->step already counts it, unless it was skipped */
  DSH_EVENT_EVAL_START = 8,
  DSH_EVENT_EVAL_BATCH = 9,
  DSH_EVENT_EVAL_END = 10,  /* the last moment to log a metric of this evaluation */
  DSH_EVENT_METRICS = 11,   /* a row of metrics.jsonl, the same on all ranks */
  DSH_EVENT_SAVE = 12,      /* put the plugin's state into a checkpoint */
  DSH_EVENT_LOAD = 13,      /* take it back */
  DSH_EVENT_COMMITTED = 14, /* [local] on rank 0, between later steps: a checkpoint is on disk */
  DSH_EVENT_FAILURE = 15,   /* [local] this rank is about to exit; errors are ignored */
  DSH_EVENT_SPAN = 16,      /* [local] time spent; listening makes the loop wait for the device */
  /* The weights are about to be validated, saved or written as the result. What is written through
   * dsh_weights now, such as an average, stands in for them. Once the save or EVAL_END is over, the
   * core undoes all writes since. Change nothing else: how often this comes depends on saves. */
  DSH_EVENT_PUBLISH = 17
};
#define DSH_EVENT_BIT(type) (UINT64_C(1) << (type))

enum {
  DSH_FLAG_SKIPPED = 1 << 0,     /* STEP_END: no update was made */
  DSH_FLAG_SANITY = 1 << 1,      /* EVAL_*: the sanity check before training; no METRICS follows */
  DSH_FLAG_INTERRUPTED = 1 << 2, /* EVAL_END: no METRICS follows; it runs again after resuming */
  DSH_FLAG_SUSPENDED = 1 << 3,   /* RUN_END: the exit status will be 75 */
  DSH_FLAG_RESUMED = 1 << 4,     /* RUN_START: training goes on from a checkpoint */
  /* METRICS: this row exists only because the run ends here. Do not act on it, or a run that is
   * extended later will differ from one that was longer from the start. */
  DSH_FLAG_CLOSING = 1 << 5
};

/* Promises, as bits, that let the loop run faster. A plugin that makes none is always run
 * correctly. */
enum {
  /* It calls no log_metric in AFTER_BACKWARD, BEFORE_UPDATE or STEP_END. If all who listen to those
   * promise it, ranks exchange a training row's metrics during backward, without stopping. */
  DSH_PROMISE_NO_STEP_METRICS = 1 << 0,
  /* Since 1.1. No result depends on whether it learns at once that a step was skipped. The loop may
   * then go on without waiting for the device: progress->step counts a step until the next one is
   * queued, STEP_END lacks DSH_FLAG_SKIPPED, and a strategy is told of an update. An optimizer
   * promises to obey `skip` and to read `device_rate` and `device_numbers`. The model, the
   * strategy, the optimizers and all who listen to STEP_START, AFTER_BACKWARD or STEP_END must
   * promise it, or each step waits. */
  DSH_PROMISE_LATE_CHECKS = 1 << 1,
  /* Since 1.1; it includes the one above. In training, batches of equal shapes make this model,
   * strategy or optimizer queue equal operations and do nothing else, so a captured step can be
   * replayed without calling it. It reads no tensor's value, no key and no progress on the host,
   * keeps no new tensor for a later step, and changes parameters only as an optimizer. A strategy
   * also accepts `end_pass` without an update at any point of a pass, after a failed capture. */
  DSH_PROMISE_REPLAYABLE = 1 << 2
};

/* Each field is zero in the events that it does not name. */
typedef struct dsh_event {
  uint32_t size;
  int32_t type;
  uint32_t flags; /* DSH_FLAG_*; test the bits that you know, since more will come */
  int32_t split;  /* EVAL_*, METRICS */
  int32_t pass;   /* AFTER_BACKWARD, BEFORE_UPDATE: which of the model's losses */

  /* EVAL_*: this rank's batches done, and in all (0 if unknown). */
  int64_t batch;
  int64_t batch_count;

  /* METRICS, sorted by name. Values may be NaN or infinite. */
  uint64_t metric_count;
  const char* const* metric_names;
  const double* metric_values;

  const dsh_state* state;           /* SAVE, LOAD */
  const dsh_checkpoint* checkpoint; /* SAVE, LOAD, COMMITTED */

  /* FAILURE: the message. SPAN: one of "data", "forward", "backward", "wait" (for other ranks),
   * "update", "validation", "checkpoint". Spans do not overlap. */
  const char* text;
  int64_t start_ns; /* SPAN, on CLOCK_MONOTONIC */
  int64_t end_ns;

  /* Since 1.1. EVAL_BATCH: the named set that the batch was of, or NULL. One evaluation goes
   * through all of a split's sets in turn. */
  const char* source;
} dsh_event;
#define DSH_EVENT_SIZE DSH_SIZE_TO(dsh_event, source)

typedef struct dsh_callback {
  uint32_t size;
  /* The DSH_EVENT_BITs of the events wanted. Asked only before the first event. */
  uint64_t (*subscriptions)(void* self);
  /* An error fails the run. */
  dsh_error* (*on_event)(void* self, const dsh_event* event);
  /* Optional. Its DSH_PROMISE_* bits. Asked only before the first step. */
  uint64_t (*promises)(void* self);
} dsh_callback;
#define DSH_CALLBACK_SIZE DSH_SIZE_TO(dsh_callback, promises)

#endif
