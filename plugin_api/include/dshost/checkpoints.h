/* A plugin's own state in a checkpoint, and the run's checkpoints as a service. */
#ifndef DSHOST_CHECKPOINTS_H
#define DSHOST_CHECKPOINTS_H

#include <dshost/plugin.h>

#define DSH_CHECKPOINTS "dshost.checkpoints/1"

/* Since 1.1. This service is a dsh_state through which a model reads the DSH_STATE_SHARED values
 * that were saved with the weights it is about to get. It is offered from the data's `prepare` to
 * the end of `build`, and its results last as long. It is empty if the model starts from scratch.
 */
#define DSH_SAVED_STATE "dshost.saved-state/1"

enum {
  /* Rank 0's value is saved, and every rank reads it. A model's goes wherever its weights go. */
  DSH_STATE_SHARED = 0,
  DSH_STATE_PER_RANK = 1, /* absent after the number of ranks has changed */
  /* As SHARED, for what differs even between equal runs, such as the length of a log. It must not
   * steer training, and `dshost ckpt diff` passes over it. */
  DSH_STATE_INCIDENTAL = 2,
  /* Since 1.1. As SHARED, for what a model needs only to resume. It stays in the checkpoints. */
  DSH_STATE_TRAINING = 3
};

/* Comes with SAVE (put, attach) and LOAD (get) and lasts for that event. Keys are private to the
 * plugin. All are [main]. */
typedef struct dsh_state dsh_state;
struct dsh_state {
  uint32_t size;
  /* Values are copied before the call returns. */
  dsh_error* (*put_bytes)(const dsh_state* state, int32_t scope, const char* key, const void* data,
                          uint64_t length);
  dsh_error* (*put_tensor)(const dsh_state* state, int32_t scope, const char* key,
                           dsh_tensor* tensor);
  /* Adds rank 0's bytes to the checkpoint as files/NAME, for other programs to read. */
  dsh_error* (*attach)(const dsh_state* state, const char* name, const void* data, uint64_t length);

  /* The result is NULL if the checkpoint lacks the key. It lasts until the event ends: do not
   * release it. */
  dsh_error* (*get_bytes)(const dsh_state* state, int32_t scope, const char* key, const void** data,
                          uint64_t* length);
  dsh_error* (*get_tensor)(const dsh_state* state, int32_t scope, const char* key,
                           dsh_tensor** tensor); /* on the CPU */

  /* State with an element for each element of a weight, such as its average. Every rank that has a
   * slice of the weight (dsh_weights.read_slice) puts a tensor of that shape, and gets one, on the
   * CPU, that fits its new slice under any strategy and number of ranks. */
  dsh_error* (*put_slice)(const dsh_state* state, const char* key, uint64_t weight,
                          dsh_tensor* tensor);
  dsh_error* (*get_slice)(const dsh_state* state, const char* key, uint64_t weight,
                          dsh_tensor** tensor);
};
#define DSH_STATE_SIZE DSH_SIZE_TO(dsh_state, get_slice)

typedef struct dsh_checkpoint {
  uint32_t size;
  uint32_t reasons; /* the DSH_REQUEST_* bits that caused it; WEIGHTS_ONLY if it cannot resume */
  int64_t step;
  const char* path; /* absolute; in SAVE, where it will be once committed */
} dsh_checkpoint;
#define DSH_CHECKPOINT_SIZE DSH_SIZE_TO(dsh_checkpoint, path)

/* For retention policies. All are [main], on rank 0 only, from RUN_START on. They see only the
 * committed checkpoints that this run made, never ones copied in from elsewhere. */
typedef struct dsh_checkpoints dsh_checkpoints;
struct dsh_checkpoints {
  uint32_t size;
  /* Visits them in order of step. */
  dsh_error* (*list)(const dsh_checkpoints* store,
                     void (*visit)(void* context, const dsh_checkpoint* checkpoint), void* context);
  /* Refuses the newest one that can resume the run. */
  dsh_error* (*remove)(const dsh_checkpoints* store, int64_t step);
  /* Points checkpoints/NAME at one, atomically. The core keeps `last` itself. */
  dsh_error* (*link)(const dsh_checkpoints* store, const char* name, int64_t step);
};
#define DSH_CHECKPOINTS_SIZE DSH_SIZE_TO(dsh_checkpoints, link)

#endif
