/* For a plugin that keeps a copy of a training run somewhere else. Both functions are optional.
 *
 * Both are [main] [collective], though only rank 0 has work to do: they may take longer than
 * --timeout, so the ranks must keep meeting meanwhile, as in dshost/sdk/courier.hpp. */
#ifndef DSHOST_REPLICA_H
#define DSHOST_REPLICA_H

#include <dshost/plugin.h>

#define DSH_REPLICA "dshost.replica/1"

/* From RUN_START on, this file in a training run's directory holds the run's id. The id outlasts
 * resumes, and a run that starts afresh gets a new one. */
#define DSH_RUN_ID_FILE ".run-id"

/* Since 1.1. If you put a file of this name into `folder`, your copy only mends the run directory:
 * its files and checkpoints each take their place there, and all others stay. */
#define DSH_MEND_FILE ".mend"

typedef struct dsh_restore {
  uint32_t size;
  /* A JSON object of the settings that alter the result. Runs that differ in it are not one run. */
  const char* settings;
  /* An empty folder on rank 0, if the run is to resume from its own directory; otherwise NULL. To
   * restore your copy, fill it like a run directory. Its contents then enter the run directory, all
   * or none, and what is in their way is set aside. */
  const char* folder;
  /* Nonzero if the run directory has nothing to resume from. If you then cannot tell whether you
   * hold a copy, return an error: the run would start from step 0. */
  int32_t is_lost;
  /* Since 1.1, like the rest. Unless `is_lost`, the step of the newest checkpoint in the run
   * directory that is intact and can resume, or the step at which the run has already finished.
   * Only with `folder`. */
  int64_t step;
  /* "auto", "last", "best", "never" or a path. With "best" or a path the run may go back on
   * purpose; otherwise, what it lacks it has lost. A path comes with `folder` only if a restarted
   * job finds its directory empty, and then yields to your copy. */
  const char* resume;
  /* [any], one call at a time; only with `folder`. Checks every byte of the checkpoint in the
   * folder `path`. If you then rename that into your copy, it is not read for checking again. */
  dsh_error* (*verify)(const struct dsh_restore* request, const char* path);
  /* Nonzero if a scheduler or launcher has started this job before. */
  int32_t is_restart;
} dsh_restore;
#define DSH_RESTORE_SIZE DSH_SIZE_TO(dsh_restore, is_restart)

typedef struct dsh_replica {
  uint32_t size;
  /* Called once in every `fit`, before the run is loaded or its files are changed. */
  dsh_error* (*restore)(void* self, const dsh_restore* request);
  /* Called in place of all events if the run had already finished: send what is still missing. */
  dsh_error* (*catch_up)(void* self);
} dsh_replica;
#define DSH_REPLICA_SIZE DSH_SIZE_TO(dsh_replica, catch_up)

#endif
