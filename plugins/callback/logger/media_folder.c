#include "media_folder.h"

#include <errno.h>

#include "row.h"

bool media_folder_init(MediaFolder* folder, const char* run_directory) {
  return join_path(folder->path, run_directory, "media") &&
         join_path(folder->index_path, folder->path, "index.jsonl");
}

/* Opening it again after a failure drops the line that was torn. */
static bool open_index(MediaFolder* folder) {
  return folder->index.file != NULL ||
         (make_parent(folder->index_path) && history_open(&folder->index, folder->index_path) &&
          history_cut_after(&folder->index, INT64_MAX));
}

static bool put_data(FILE* out, const void* subject) {
  const dsh_media_item* item = subject;
  return fwrite(item->data, 1, item->length, out) == item->length;
}

static bool write_file(const MediaFolder* folder, const dsh_media_item* item) {
  if (item->kind != DSH_MEDIA_IMAGE && item->kind != DSH_MEDIA_AUDIO) return true;
  Path path;
  return join_path(path, folder->path, item->file_name) && make_parent(path) &&
         replace_file(path, put_data, item);
}

bool media_folder_add(MediaFolder* folder, const dsh_media_item* item) {
  if (open_index(folder)) {
    /* The file first, so that a reader of the index finds it. */
    if (!write_file(folder, item)) return false;
    char* row = format_media_row(item);
    if (row != NULL && history_append(&folder->index, row)) return true;
  }
  const int cause = errno;
  history_close(&folder->index);
  errno = cause;
  return false;
}
