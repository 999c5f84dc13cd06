/* Events, the host, the run, state, checkpoints and the replica interface. */
#define NAME "witness"
#include <dshost/callback.h>
#include <dshost/replica.h>

#include "common.h"

static int64_t steps_seen;

static dsh_error* introduce(void) {
  dsh_option word = {DSH_OPTION_SIZE}, pause = word, unset = word, steps = word;
  TRY(host->option(host, "word", &word));
  TRY(host->option(host, "pause", &pause));
  TRY(host->option(host, "fail-at", &unset));
  TRY(host->setting(host, "max-steps", &steps));
  note("options %s %g %d %" PRId64, word.text, pause.real, unset.is_set, steps.integer);
  note("run %d %d/%d %d/%d %" PRIu64 " %s %" PRId64 " %" PRId64 " %d", run->command, run->rank,
       run->world_size, run->local_rank, run->local_size, run->seed, run->device,
       run->progress->steps_per_epoch, run->progress->planned_steps, run->stop_signal(run));
  note("unknown %d %d", host->get_service(host, "nothing/1") == NULL,
       strstr(host->settings_json(host), "max-steps") == NULL);
  dsh_error* error = host->option(host, "nothing", &word);
  note("error %d %d", host->error_kind(error), strstr(host->error_message(error), "nothing") != 0);
  host->free_error(error);
  host->log(host, DSH_LOG_WARNING, "a witness is present");
  double ranks = run->rank + 1;
  TRY(run->sum_over_ranks(run, &ranks, 1));
  note("sum %g", ranks);
  return NULL;
}

static dsh_error* end_step(void) {
  const int64_t step = run->progress->step;
  dsh_option fail_at = {DSH_OPTION_SIZE};
  TRY(host->option(host, "fail-at", &fail_at));
  if (step == fail_at.integer) return host->make_error(DSH_ERROR_USAGE, "told to fail");
  ++steps_seen;
  if (step <= 2) run->request(run, DSH_REQUEST_SAVE, DSH_FROM_ALL_RANKS);
  note("STEP_END %" PRId64 " %" PRId64, step, run->progress->samples);
  return NULL;
}

static dsh_error* save(const dsh_state* state) {
  const int64_t own = 100 + run->rank;
  TRY(state->put_bytes(state, DSH_STATE_SHARED, "seen", &steps_seen, sizeof steps_seen));
  TRY(state->put_bytes(state, DSH_STATE_PER_RANK, "own", &own, sizeof own));
  TRY(state->put_bytes(state, DSH_STATE_INCIDENTAL, "at", run->directory, strlen(run->directory)));
  return state->attach(state, "witness.txt", "sworn", 5);
}

static dsh_error* load(const dsh_state* state) {
  const void *seen, *own, *at, *absent;
  uint64_t length;
  int64_t number;
  TRY(state->get_bytes(state, DSH_STATE_SHARED, "absent", &absent, &length));
  TRY(state->get_bytes(state, DSH_STATE_SHARED, "seen", &seen, &length));
  TRY(state->get_bytes(state, DSH_STATE_PER_RANK, "own", &own, &length));
  TRY(state->get_bytes(state, DSH_STATE_INCIDENTAL, "at", &at, &length));
  memcpy(&steps_seen, seen, sizeof steps_seen);
  memcpy(&number, own, sizeof number);
  note("LOAD %" PRId64 " %" PRId64 " %d %d", steps_seen, number, absent == NULL,
       length == strlen(run->directory) && memcmp(at, run->directory, length) == 0);
  return NULL;
}

static void visit(void* context, const dsh_checkpoint* checkpoint) {
  note("%s %" PRId64 " %s", (const char*)context, checkpoint->step, strrchr(checkpoint->path, '/'));
}

static dsh_error* tidy_up(void) {
  const dsh_checkpoints* store = host->get_service(host, DSH_CHECKPOINTS);
  TRY(store->remove(store, 1));
  TRY(store->link(store, "witnessed", 2));
  return store->list(store, visit, "kept");
}

static dsh_error* on_event(void* self, const dsh_event* event) {
  double value = 0;
  switch (event->type) {
    case DSH_EVENT_RUN_START:
      note("RUN_START %u", event->flags);
      return event->flags & DSH_FLAG_RESUMED ? NULL : introduce();
    case DSH_EVENT_RUN_END:
      note("RUN_END %u %d", event->flags, run->last_metric(run, "seen", &value) ? (int)value : -1);
      return event->flags == 0 && run->rank == 0 ? tidy_up() : NULL;
    case DSH_EVENT_EPOCH_START: note("EPOCH_START"); break;
    case DSH_EVENT_EPOCH_END: note("EPOCH_END %" PRId64, run->progress->epoch); break;
    case DSH_EVENT_STEP_START: note("STEP_START"); break;
    case DSH_EVENT_AFTER_BACKWARD: note("AFTER_BACKWARD %d", event->pass); break;
    case DSH_EVENT_BEFORE_UPDATE: note("BEFORE_UPDATE %d", event->pass); break;
    case DSH_EVENT_STEP_END: return end_step();
    case DSH_EVENT_PUBLISH: note("PUBLISH"); break;
    case DSH_EVENT_EVAL_START: note("EVAL_START %d %u", event->split, event->flags); break;
    case DSH_EVENT_EVAL_BATCH:
      note("EVAL_BATCH %" PRId64 "/%" PRId64, event->batch, event->batch_count);
      break;
    case DSH_EVENT_EVAL_END:
      note("EVAL_END");
      return run->log_metric(run, "seen", 2.0 * steps_seen, 2);
    case DSH_EVENT_METRICS:
      for (uint64_t i = 0; i < event->metric_count; ++i) {
        if (strcmp(event->metric_names[i], "seen") == 0) value = event->metric_values[i];
      }
      note("METRICS %d %g", event->split, value);
      break;
    case DSH_EVENT_SAVE:
      note("SAVE %" PRId64 " %u", event->checkpoint->step, event->checkpoint->reasons);
      return save(event->state);
    case DSH_EVENT_LOAD: return load(event->state);
    case DSH_EVENT_COMMITTED: note("local COMMITTED %" PRId64, event->checkpoint->step); break;
    case DSH_EVENT_FAILURE: note("local FAILURE %s", event->text); break;
    case DSH_EVENT_SPAN:
      note("local SPAN %s %d", event->text, event->start_ns > 0 && event->end_ns >= event->start_ns);
      break;
  }
  return NULL;
}

/* Also events that nobody has thought of yet. */
static uint64_t subscriptions(void* self) { return ~UINT64_C(0); }
static uint64_t promises(void* self) { return DSH_PROMISE_NO_STEP_METRICS; }

static dsh_error* restore(void* self, const dsh_restore* request) {
  note("restore %c %d %d", request->settings[0], request->folder != NULL, request->is_lost);
  return NULL;
}

static dsh_error* catch_up(void* self) {
  note("catch_up");
  return NULL;
}

static const void* get_interface(void* self, const char* id) {
  static const dsh_callback callback = {DSH_CALLBACK_SIZE, subscriptions, on_event, promises};
  static const dsh_replica replica = {DSH_REPLICA_SIZE, restore, catch_up};
  OFFER(DSH_CALLBACK, callback);
  OFFER(DSH_REPLICA, replica);
  return NULL;
}

DSH_MANIFEST({
  "name": "witness", "kind": "callback", "help": "Notes every event",
  "aliases": {"loud-witness": {"word": "LOUD"}},
  "options": [
    {"name": "word", "type": "choice", "choices": ["soft", "LOUD"], "default": "soft", "help": "Any"},
    {"name": "pause", "type": "duration", "default": "2m", "min": 0, "max": 600, "help": "Any"},
    {"name": "fail-at", "type": "int", "transient": true, "help": "A step"},
    {"name": "token", "type": "string", "secret": true, "help": "Any"},
    {"name": "folder", "type": "path", "alters-result": false, "help": "Any"},
    {"name": "server", "type": "address", "credentials": "use a token", "help": "Any"},
    {"name": "sure", "type": "bool", "default": true, "help": "Any"}
  ]
});
