/* A sound callback that counts steps, until --flawed.flaw or a macro gives it one flaw. */
#include <dshost/callback.h>
#include <dshost/manifest.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#ifdef MANIFEST
DSH_MANIFEST_TEXT(MANIFEST);
#elif !defined(NO_MANIFEST)
DSH_MANIFEST({
  "name": "flawed", "kind": "callback", "help": "Breaks one rule, for tests of `dshost check`",
  "options": [{"name": "flaw", "type": "string", "default": "", "help": "See flawed.c"}]
});
#endif

#ifdef LEAKS
int64_t steps_seen;
#endif
#ifdef IMPORTS
double IMPORTS(double value);
static double (*volatile imported)(double) __attribute__((used)) = IMPORTS;
#endif
#ifdef ON_LOAD
__attribute__((constructor)) static void on_load(void) { ON_LOAD; }
#endif
#ifndef ENTRY_SIZE
#define ENTRY_SIZE DSH_PLUGIN_SIZE
#endif

static const dsh_run* run;
static const char* flaw;
static int64_t count;

static int has(const char* name) { return strcmp(flaw, name) == 0; }

static dsh_error* keep_count(const dsh_event* event) {
  const dsh_state* state = event->state;
  const int32_t scope = has("shares-own-state") ? DSH_STATE_SHARED : DSH_STATE_PER_RANK;
  if (has("saves-nothing")) return NULL;
  if (event->type == DSH_EVENT_SAVE) {
    return state->put_bytes(state, scope, "count", &count, sizeof count);
  }
  const void* saved = NULL;
  uint64_t length = 0;
  dsh_error* error = state->get_bytes(state, scope, "count", &saved, &length);
  if (has("crashes-in-load")) abort();
  if (saved && !has("loads-nothing")) memcpy(&count, saved, sizeof count);
  return error;
}

static dsh_error* on_event(void* self, const dsh_event* event) {
  (void)self;
  if (event->type != DSH_EVENT_STEP_END) return keep_count(event);
  if (has("crashes-in-step")) abort();
  if (has("ends-the-run")) run->request(run, DSH_REQUEST_FINISH, DSH_FROM_ALL_RANKS);
  count += has("counts-by-pid") ? getpid() : run->rank + 1;
  return run->log_metric(run, "count", (double)count, 1);
}

static uint64_t subscriptions(void* self) {
  (void)self;
  return DSH_EVENT_BIT(DSH_EVENT_STEP_END) | DSH_EVENT_BIT(DSH_EVENT_SAVE) |
         DSH_EVENT_BIT(DSH_EVENT_LOAD);
}

static dsh_error* create(const dsh_host* host, void** self) {
  dsh_option option = {.size = DSH_OPTION_SIZE};
  dsh_error* error = host->option(host, "flaw", &option);
  if (error) return error;
  flaw = option.text;
  run = host->get_service(host, DSH_RUN);
  *self = NULL;
  if (has("crashes-in-create")) abort();
  while (has("hangs-in-create")) pause();
  return has("refuses") ? host->make_error(DSH_ERROR_FAILURE, "not today") : NULL;
}

static void destroy(void* self) {
  (void)self;
  if (has("crashes-in-destroy")) abort();
}

static const void* get_interface(void* self, const char* id) {
  static dsh_callback table = {.subscriptions = subscriptions};
  (void)self;
  table.size = has("wrong-size") ? 4096 : DSH_CALLBACK_SIZE;
  table.on_event = has("lacks-a-function") ? NULL : on_event;
  if (has("crashes-on-unknown-ids") && strstr(id, "unheard")) abort();
  if (has("compares-prefixes") && strstr(id, DSH_CALLBACK)) return &table;
  return strcmp(id, DSH_CALLBACK) == 0 && !has("offers-nothing") ? &table : NULL;
}

static const dsh_plugin plugin __attribute__((used)) = {ENTRY_SIZE, create, destroy, get_interface};
#ifndef NO_ENTRY
DSH_ENTRY { return &plugin; }
#endif
