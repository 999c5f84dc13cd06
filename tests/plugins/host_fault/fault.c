/* Misbehaves on one rank after one step, in each way that the launcher must survive. */
#include <dshost/callback.h>
#include <dshost/manifest.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

DSH_MANIFEST({
  "name": "host_fault", "kind": "callback", "help": "Misbehaves, for tests of the launcher",
  "options": [
    {"name": "how", "type": "choice", "default": "talk",
     "choices": ["talk", "fail", "refuse", "abort", "segfault", "kill", "exit", "freeze",
                 "dawdle", "toil"]},
    {"name": "rank", "type": "int", "default": 0, "help": "-1 for all"},
    {"name": "step", "type": "int", "default": 3, "help": "0 for create, -1 for destroy"},
    {"name": "seconds", "type": "int", "default": 1, "help": "How long to dawdle, or to toil in a child"},
    {"name": "once", "type": "path", "help": "Behave if this file exists, and create it"},
    {"name": "token", "type": "string", "secret": true, "help": "Its length is logged"}
  ]
});

static dsh_option option(const dsh_host* host, const char* name) {
  dsh_option value = {.size = DSH_OPTION_SIZE};
  if (host->option(host, name, &value) != NULL) abort();
  return value;
}

static int is_first_time(const dsh_host* host) {
  const dsh_option once = option(host, "once");
  if (!once.is_set) return 1;
  FILE* marker = fopen(once.text, "wx");
  return marker != NULL && fclose(marker) == 0;
}

static void talk(const dsh_host* host) {
  char* line = NULL;
  if (asprintf(&line, "the token has %zu letters\nOMP_NUM_THREADS is %s",
               strlen(option(host, "token").text), getenv("OMP_NUM_THREADS")) < 0) {
    abort();
  }
  host->log(host, DSH_LOG_DEBUG, "a detail");
  host->log(host, DSH_LOG_INFO, "some news");
  host->log(host, DSH_LOG_WARNING, line);
  free(line);
}

/* Even through a signal. */
static void dawdle(time_t seconds) {
  struct timespec left = {.tv_sec = seconds};
  while (nanosleep(&left, &left) != 0) continue;
}

/* As a compiler would, while the rank only waits. */
static void toil(time_t seconds) {
  const time_t end = time(NULL) + seconds;
  const pid_t child = fork();
  while (child == 0) {
    if (time(NULL) > end) _exit(0);
  }
  waitpid(child, NULL, 0);
}

static dsh_error* misbehave(const dsh_host* host, int64_t step) {
  const dsh_run* run = host->get_service(host, DSH_RUN);
  const int64_t rank = option(host, "rank").integer;
  if ((rank != -1 && rank != run->rank) || step != option(host, "step").integer ||
      !is_first_time(host)) {
    return NULL;
  }
  const char* how = option(host, "how").text;
  if (strcmp(how, "fail") == 0) return host->make_error(DSH_ERROR_FAILURE, "the kettle is empty");
  if (strcmp(how, "refuse") == 0) return host->make_error(DSH_ERROR_USAGE, "bring a kettle");
  if (strcmp(how, "abort") == 0) abort();
  if (strcmp(how, "segfault") == 0) {
    signal(SIGSEGV, SIG_DFL); /* a sanitizer would report it as a real one */
    raise(SIGSEGV);
  }
  if (strcmp(how, "kill") == 0) raise(SIGKILL);
  if (strcmp(how, "exit") == 0) exit(0);
  if (strcmp(how, "dawdle") == 0) dawdle(option(host, "seconds").integer);
  if (strcmp(how, "toil") == 0) toil(option(host, "seconds").integer);
  while (strcmp(how, "freeze") == 0) pause();
  talk(host);
  return NULL;
}

static uint64_t subscriptions(void* self) {
  (void)self;
  return DSH_EVENT_BIT(DSH_EVENT_STEP_END);
}

static uint64_t promises(void* self) {
  (void)self;
  return DSH_PROMISE_LATE_CHECKS;
}

static dsh_error* on_event(void* self, const dsh_event* event) {
  (void)event;
  const dsh_host* host = self;
  const dsh_run* run = host->get_service(host, DSH_RUN);
  return misbehave(host, run->progress->step);
}

static dsh_error* create(const dsh_host* host, void** self) {
  *self = (void*)host;
  return misbehave(host, 0);
}

static void destroy(void* self) { misbehave(self, -1); }

static const void* get_interface(void* self, const char* id) {
  (void)self;
  static const dsh_callback callback = {DSH_CALLBACK_SIZE, subscriptions, on_event, promises};
  return strcmp(id, DSH_CALLBACK) == 0 ? &callback : NULL;
}

DSH_ENTRY {
  static const dsh_plugin plugin = {DSH_PLUGIN_SIZE, create, destroy, get_interface};
  return &plugin;
}
