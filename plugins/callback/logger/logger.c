/* Writes metrics.jsonl, metrics.csv and the media folder. It is plain C and links only libc, as any
 * third party's plugin may. */
#include <dshost/callback.h>
#include <dshost/directory.h>
#include <dshost/manifest.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "csv.h"
#include "media_folder.h"

DSH_MANIFEST({
  "name": "logger", "kind": "callback",
  "help": "Writes every row of metrics to metrics.jsonl and metrics.csv, and media to media/"
});

/* Where a file ended at a checkpoint, under these keys of the plugin's state. */
typedef struct SavedMark {
  const char* length_key;
  const char* row_key;
  bool loaded;
  Mark mark;
} SavedMark;

typedef struct Logger {
  const dsh_host* host;
  const dsh_run* run;
  Path path;
  History history;
  Csv csv;
  MediaFolder media;
  SavedMark history_end;
  SavedMark index_end;
  bool csv_has_failed;
  int64_t media_lost;
} Logger;

typedef char Message[PATH_MAX + 256];

static dsh_error* out_of_memory(const dsh_host* host) {
  return host->make_error(DSH_ERROR_FAILURE, "out of memory");
}

static dsh_error* file_error(const Logger* logger, const char* path) {
  Message message;
  snprintf(message, sizeof message,
           "cannot write %s: %s; check the space and permissions there, then run again", path,
           strerror(errno));
  return logger->host->make_error(DSH_ERROR_FAILURE, message);
}

static void warn_of_file(const Logger* logger, const char* path, const char* consequence) {
  Message message;
  snprintf(message, sizeof message, "cannot write %s: %s; %s", path, strerror(errno), consequence);
  logger->host->log(logger->host, DSH_LOG_WARNING, message);
}

static void note_csv_result(Logger* logger, bool written) {
  if (written || logger->csv_has_failed) return;
  logger->csv_has_failed = true;
  warn_of_file(logger, logger->csv.path, "it will catch up with metrics.jsonl once that is mended");
}

static dsh_error* save_mark(const dsh_state* state, const SavedMark* keys, const Mark* end) {
  dsh_error* error = state->put_bytes(state, DSH_STATE_INCIDENTAL, keys->length_key, &end->length,
                                      sizeof end->length);
  if (error != NULL || end->last_row == NULL) return error;
  return state->put_bytes(state, DSH_STATE_INCIDENTAL, keys->row_key, end->last_row,
                          strlen(end->last_row));
}

static dsh_error* save(const Logger* logger, const dsh_state* state) {
  dsh_error* error = save_mark(state, &logger->history_end, &logger->history.end);
  const bool end_is_unknown = logger->media.index.file == NULL && logger->media_lost > 0;
  if (error != NULL || end_is_unknown) return error;
  return save_mark(state, &logger->index_end, &logger->media.index.end);
}

static dsh_error* load_mark(const dsh_host* host, const dsh_state* state, SavedMark* saved) {
  Mark* end = &saved->mark;
  const void* data = NULL;
  uint64_t size = 0;
  dsh_error* error = state->get_bytes(state, DSH_STATE_INCIDENTAL, saved->length_key, &data, &size);
  if (error != NULL || data == NULL || size != sizeof end->length) return error;
  memcpy(&end->length, data, size);
  saved->loaded = true;

  error = state->get_bytes(state, DSH_STATE_INCIDENTAL, saved->row_key, &data, &size);
  if (error != NULL || data == NULL) return error;
  end->last_row = strndup(data, size);
  return end->last_row == NULL ? out_of_memory(host) : NULL;
}

static dsh_error* load(Logger* logger, const dsh_state* state) {
  dsh_error* error = load_mark(logger->host, state, &logger->history_end);
  return error != NULL ? error : load_mark(logger->host, state, &logger->index_end);
}

/* Rows written after the checkpoint are about to be written again. */
static bool open_rewound(const Logger* logger, History* history, const char* path,
                         const SavedMark* saved, bool resumed) {
  if (!history_open(history, path)) return false;
  if (!resumed) return history_cut_to(history, &(Mark){0});
  if (saved->loaded && history_holds(history, &saved->mark)) {
    return history_cut_to(history, &saved->mark);
  }
  return history_cut_after(history, logger->run->progress->step);
}

static dsh_error* start(Logger* logger, bool resumed) {
  const dsh_directory* held = logger->host->get_service(logger->host, DSH_DIRECTORY);
  const char* directory = held->output;
  MediaFolder* media = &logger->media;
  if (!join_path(logger->path, directory, "metrics.jsonl") ||
      !join_path(logger->csv.path, directory, "metrics.csv") ||
      !media_folder_init(media, directory)) {
    return file_error(logger, directory);
  }
  /* Without the history that it is made from, a table could not be made again. */
  if (access(logger->path, F_OK) != 0 && !keep_as_earlier(logger->csv.path)) {
    return file_error(logger, directory);
  }
  if (!open_rewound(logger, &logger->history, logger->path, &logger->history_end, resumed)) {
    return file_error(logger, logger->path);
  }
  if (access(media->index_path, F_OK) == 0 &&
      !open_rewound(logger, &media->index, media->index_path, &logger->index_end, resumed)) {
    return file_error(logger, media->index_path);
  }
  note_csv_result(logger, csv_rewrite(&logger->csv, &logger->history));
  return NULL;
}

static dsh_error* append(Logger* logger, const dsh_event* metrics) {
  char* row = format_row(logger->run->progress, metrics);
  if (row == NULL) return out_of_memory(logger->host);
  if (!history_append(&logger->history, row)) return file_error(logger, logger->path);
  note_csv_result(logger, csv_follow(&logger->csv, &logger->history));
  return NULL;
}

static void finish(Logger* logger) {
  if (logger->history.file != NULL && !logger->csv.current) {
    note_csv_result(logger, csv_rewrite(&logger->csv, &logger->history));
  }
  if (logger->media_lost == 0) return;
  Message message;
  snprintf(message, sizeof message, "%lld items could not be written to %s",
           (long long)logger->media_lost, logger->media.path);
  logger->host->log(logger->host, DSH_LOG_WARNING, message);
}

static uint64_t subscriptions(void* self) {
  const Logger* logger = self;
  if (logger->run->rank != 0) return 0;
  return DSH_EVENT_BIT(DSH_EVENT_LOAD) | DSH_EVENT_BIT(DSH_EVENT_RUN_START) |
         DSH_EVENT_BIT(DSH_EVENT_METRICS) | DSH_EVENT_BIT(DSH_EVENT_SAVE) |
         DSH_EVENT_BIT(DSH_EVENT_RUN_END) | DSH_EVENT_BIT(DSH_EVENT_FAILURE);
}

static dsh_error* on_event(void* self, const dsh_event* event) {
  switch (event->type) {
    case DSH_EVENT_LOAD:
      return load(self, event->state);
    case DSH_EVENT_RUN_START:
      return start(self, (event->flags & DSH_FLAG_RESUMED) != 0);
    case DSH_EVENT_METRICS:
      return append(self, event);
    case DSH_EVENT_SAVE:
      return save(self, event->state);
    default:
      finish(self);
      return NULL;
  }
}

static uint64_t media_kinds(void* self) {
  (void)self;
  return DSH_MEDIA_ALL_KINDS;
}

static dsh_error* receive_media(void* self, const dsh_media_item* item) {
  Logger* logger = self;
  if (!media_folder_add(&logger->media, item) && logger->media_lost++ == 0) {
    warn_of_file(logger, logger->media.path,
                 "the run goes on, and loses media until that is mended");
  }
  return NULL;
}

static dsh_error* create(const dsh_host* host, void** self) {
  Logger* logger = calloc(1, sizeof *logger);
  if (logger == NULL) return out_of_memory(host);
  logger->host = host;
  logger->run = host->get_service(host, DSH_RUN);
  logger->history_end = (SavedMark){"length", "last-row"};
  logger->index_end = (SavedMark){"media-length", "media-last-row"};
  *self = logger;
  return NULL;
}

static void destroy(void* self) {
  Logger* logger = self;
  history_close(&logger->history);
  history_close(&logger->media.index);
  csv_free(&logger->csv);
  free(logger->history_end.mark.last_row);
  free(logger->index_end.mark.last_row);
  free(logger);
}

static const void* get_interface(void* self, const char* id) {
  static const dsh_callback kCallback = {
      .size = DSH_CALLBACK_SIZE, .subscriptions = subscriptions, .on_event = on_event};
  static const dsh_media_sink kSink = {DSH_MEDIA_SINK_SIZE, media_kinds, receive_media};
  (void)self;
  if (strcmp(id, DSH_MEDIA_SINK) == 0) return &kSink;
  return strcmp(id, DSH_CALLBACK) == 0 ? &kCallback : NULL;
}

DSH_ENTRY {
  static const dsh_plugin kPlugin = {DSH_PLUGIN_SIZE, create, destroy, get_interface};
  return &kPlugin;
}
