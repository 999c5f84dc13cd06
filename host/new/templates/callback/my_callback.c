/* Counts the run's validations, across restarts, and logs the count with each. */
#include <dshost/callback.h>
#include <dshost/manifest.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
  const dsh_host* host;
  int64_t count;
} counter;

static dsh_error* on_event(void* self, const dsh_event* event) {
  counter* me = self;
  const dsh_state* state = event->state;
  if (event->type == DSH_EVENT_SAVE) {
    return state->put_bytes(state, DSH_STATE_SHARED, "count", &me->count, sizeof me->count);
  }
  if (event->type == DSH_EVENT_LOAD) {
    const void* saved = NULL;
    uint64_t length = 0;
    dsh_error* error = state->get_bytes(state, DSH_STATE_SHARED, "count", &saved, &length);
    if (saved && length == sizeof me->count) memcpy(&me->count, saved, length);
    return error;
  }
  if (event->flags & (DSH_FLAG_SANITY | DSH_FLAG_INTERRUPTED)) return NULL; /* no row follows */
  const dsh_run* run = me->host->get_service(me->host, DSH_RUN);
  return run->log_metric(run, "my_callback/count", (double)++me->count, 1);
}

static uint64_t subscriptions(void* self) {
  (void)self;
  return DSH_EVENT_BIT(DSH_EVENT_EVAL_END) | DSH_EVENT_BIT(DSH_EVENT_SAVE) |
         DSH_EVENT_BIT(DSH_EVENT_LOAD);
}

static dsh_error* create(const dsh_host* host, void** self) {
  counter* me = *self = malloc(sizeof *me);
  if (!me) return host->make_error(DSH_ERROR_FAILURE, "out of memory");
  *me = (counter){.host = host};
  return NULL;
}

static const void* get_interface(void* self, const char* id) {
  static const dsh_callback callback = {
      .size = DSH_CALLBACK_SIZE, .subscriptions = subscriptions, .on_event = on_event};
  (void)self;
  return strcmp(id, DSH_CALLBACK) == 0 ? &callback : NULL;
}

static const dsh_plugin plugin = {
    .size = DSH_PLUGIN_SIZE, .create = create, .destroy = free, .get_interface = get_interface};
DSH_ENTRY { return &plugin; }
DSH_MANIFEST({"name": "my_callback", "kind": "callback", "help": "Counts validations"});
