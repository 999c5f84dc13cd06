/* The media folder: images and audio as files, and an index of everything. Functions return false
 * on failure, with the cause in errno. */
#ifndef DSHOST_LOGGER_MEDIA_FOLDER_H
#define DSHOST_LOGGER_MEDIA_FOLDER_H

#include <dshost/media.h>

#include "files.h"
#include "history.h"

typedef struct MediaFolder {
  Path path;
  Path index_path;
  History index; /* closed until there is one, and after a failure */
} MediaFolder;

/* It touches no file: a run without media gets no folder. */
bool media_folder_init(MediaFolder* folder, const char* run_directory);
bool media_folder_add(MediaFolder* folder, const dsh_media_item* item);

#endif
