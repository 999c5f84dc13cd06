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

/* What a plugin keeps in the directory, as its manifest's "files" say. */
enum {
  /* "history": a file of JSON lines, each with a "step". It is synced before each commit. */
  DSH_FILE_HISTORY = 0,
  /* "log": a file, or a folder of files, that grows with the run or is made anew from it. */
  DSH_FILE_LOG = 1,
  /* "collection": a folder of many files that never change. Its `index` is a history whose lines
   * name them, from the folder on, as "file". */
  DSH_FILE_COLLECTION = 2,
  /* "outbox": a folder of logs that wait to be sent, each under its run's id. It is never set
   * aside, and its subfolders are not part of the run. */
  DSH_FILE_OUTBOX = 3
};

typedef struct dsh_declared_file {
  uint32_t size;
  int32_t kind;
  const char* path;  /* a name in the directory itself */
  const char* index; /* of a collection, from the directory on; otherwise NULL */
} dsh_declared_file;
#define DSH_DECLARED_FILE_SIZE DSH_SIZE_TO(dsh_declared_file, index)

typedef struct dsh_directory {
  uint32_t size;
  const char* output; /* where to write: what dsh_run.directory named */
  const char* run;    /* the same, or the training run's if this command evaluates one */
  /* Those of all plugins in reach, loaded or not, since an earlier start may have had others. */
  uint64_t file_count;
  const dsh_declared_file* const* files;
} dsh_directory;
#define DSH_DIRECTORY_SIZE DSH_SIZE_TO(dsh_directory, files)

#endif
