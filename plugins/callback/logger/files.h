/* Paths and whole files. Functions return false on failure, with the cause in errno. */
#ifndef DSHOST_LOGGER_FILES_H
#define DSHOST_LOGGER_FILES_H

#include <limits.h>
#include <stdbool.h>
#include <stdio.h>

typedef char Path[PATH_MAX];

bool join_path(Path path, const char* folder, const char* name);
/* Makes the folder that holds `path`, unless it exists. */
bool make_parent(const char* path);

/* Readers see the old file or all of the new one. `put` may fail too. */
bool replace_file(const char* path, bool (*put)(FILE* out, const void* subject),
                  const void* subject);

/* Renames NAME.EXT, if it exists, to the first free NAME.earlier-N.EXT. */
bool keep_as_earlier(const char* path);

#endif
