/* Writes metrics.jsonl. It is plain C and links only libc, as any third party's plugin may. */
#include <dshost/callback.h>
#include <dshost/manifest.h>
#include <errno.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>

#include "history.h"
#include "row.h"

DSH_MANIFEST({
  "name": "logger", "kind": "callback", "help": "Writes every row of metrics to metrics.jsonl"
});

typedef struct Logger {
  const dsh_host* host;
  const dsh_run* run;
  char path[PATH_MAX];
  History history;
  bool has_saved_end;
  Mark saved_end; /* where the file ended at the checkpoint that the run resumes from */
} Logger;

static dsh_error* out_of_memory(const dsh_host* host) {
  return host->make_error(DSH_ERROR_FAILURE, "out of memory");
}

static dsh_error* file_error(const Logger* logger) {
  char message[PATH_MAX + 256];
  snprintf(message, sizeof message,
           "cannot write %s: %s; check the space and permissions there, then run again",
           logger->path, strerror(errno));
  return logger->host->make_error(DSH_ERROR_FAILURE, message);
}

static dsh_error* save(const Logger* logger, const dsh_state* state) {
  const Mark* end = &logger->history.end;
  dsh_error* error =
      state->put_bytes(state, DSH_STATE_SHARED, "length", &end->length, sizeof end->length);
  if (error != NULL || end->last_row == NULL) return error;
  return state->put_bytes(state, DSH_STATE_SHARED, "last-row", end->last_row,
                          strlen(end->last_row));
}

static dsh_error* load(Logger* logger, const dsh_state* state) {
  Mark* end = &logger->saved_end;
  const void* data = NULL;
  uint64_t size = 0;
  dsh_error* error = state->get_bytes(state, DSH_STATE_SHARED, "length", &data, &size);
  if (error != NULL || data == NULL || size != sizeof end->length) return error;
  memcpy(&end->length, data, size);
  logger->has_saved_end = true;

  error = state->get_bytes(state, DSH_STATE_SHARED, "last-row", &data, &size);
  if (error != NULL || data == NULL) return error;
  end->last_row = strndup(data, size);
  return end->last_row == NULL ? out_of_memory(logger->host) : NULL;
}

/* Rows written after the checkpoint are about to be written again. */
static bool rewind_history(Logger* logger, bool resumed) {
  History* history = &logger->history;
  if (!resumed) return history_cut_to(history, &(Mark){0});
  if (logger->has_saved_end && history_holds(history, &logger->saved_end)) {
    return history_cut_to(history, &logger->saved_end);
  }
  return history_cut_after(history, logger->run->progress->step);
}

static dsh_error* start(Logger* logger, bool resumed) {
  const int length =
      snprintf(logger->path, sizeof logger->path, "%s/metrics.jsonl", logger->run->directory);
  if (length >= (int)sizeof logger->path) {
    errno = ENAMETOOLONG;
    return file_error(logger);
  }
  const bool ready =
      history_open(&logger->history, logger->path) && rewind_history(logger, resumed);
  return ready ? NULL : file_error(logger);
}

static dsh_error* append(Logger* logger, const dsh_event* metrics) {
  char* row = format_row(logger->run->progress, metrics);
  if (row == NULL) return out_of_memory(logger->host);
  return history_append(&logger->history, row) ? NULL : file_error(logger);
}

static uint64_t subscriptions(void* self) {
  const Logger* logger = self;
  if (logger->run->rank != 0) return 0;
  return DSH_EVENT_BIT(DSH_EVENT_LOAD) | DSH_EVENT_BIT(DSH_EVENT_RUN_START) |
         DSH_EVENT_BIT(DSH_EVENT_METRICS) | DSH_EVENT_BIT(DSH_EVENT_SAVE);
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
      return NULL;
  }
}

static dsh_error* create(const dsh_host* host, void** self) {
  Logger* logger = calloc(1, sizeof *logger);
  if (logger == NULL) return out_of_memory(host);
  logger->host = host;
  logger->run = host->get_service(host, DSH_RUN);
  *self = logger;
  return NULL;
}

static void destroy(void* self) {
  Logger* logger = self;
  history_close(&logger->history);
  free(logger->saved_end.last_row);
  free(logger);
}

static const void* get_interface(void* self, const char* id) {
  static const dsh_callback kCallback = {DSH_CALLBACK_SIZE, subscriptions, on_event};
  (void)self;
  return strcmp(id, DSH_CALLBACK) == 0 ? &kCallback : NULL;
}

DSH_ENTRY {
  static const dsh_plugin kPlugin = {DSH_PLUGIN_SIZE, create, destroy, get_interface};
  return &kPlugin;
}
