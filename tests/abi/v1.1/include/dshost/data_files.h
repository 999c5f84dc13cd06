/* The files that a split's samples come from. Since ABI 1.1.
 *
 * Their bytes identify the data: the core compares them between ranks and between the parts of a
 * run, and watches them while it runs. */
#ifndef DSHOST_DATA_FILES_H
#define DSHOST_DATA_FILES_H

#include <dshost/plugin.h>

#define DSH_DATA_FILES "dshost.data-files/1"

enum {
  /* The plugin never opens the path again: it has mapped the file, keeps it open or has read it.
   * Another file that takes its name is then no harm to a running job. */
  DSH_FILE_OPENED_ONCE = 1 << 0
};

typedef struct dsh_data_files dsh_data_files;
struct dsh_data_files {
  uint32_t size;
  /* [main] Within dsh_data.open: names a file of that split. Every rank must name its files in
   * the same order. A file that was named before is passed over. */
  dsh_error* (*add)(const dsh_data_files* files, const char* path, uint32_t flags);
};
#define DSH_DATA_FILES_SIZE DSH_SIZE_TO(dsh_data_files, add)

#endif
