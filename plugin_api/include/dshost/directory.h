/* The run's directory as dshost holds it open. Since ABI 1.1.
 *
 * dsh_run.directory is the name that the directory had at the start. If somebody moves or replaces
 * it, that name leads elsewhere, perhaps into another run. These paths lead to the very directory
 * that the run has locked, wherever it is now. They are valid only in this process: resolve them
 * with realpath() before you store one or pass it to another program. In messages, the host
 * replaces them with the directory's name. */
#ifndef DSHOST_DIRECTORY_H
#define DSHOST_DIRECTORY_H

#include <dshost/plugin.h>

#define DSH_DIRECTORY "dshost.directory/1"

typedef struct dsh_directory {
  uint32_t size;
  const char* output; /* where to write: what dsh_run.directory named */
  const char* run;    /* the same, or the training run's if this command evaluates one */
} dsh_directory;
#define DSH_DIRECTORY_SIZE DSH_SIZE_TO(dsh_directory, run)

#endif
