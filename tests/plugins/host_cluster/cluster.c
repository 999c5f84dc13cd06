/* A scheduler that reads a process's place on this machine from the environment. */
#include <dshost/callback.h>
#include <dshost/cluster.h>
#include <dshost/manifest.h>
#include <stdlib.h>
#include <string.h>

DSH_MANIFEST({
  "name": "host_cluster", "kind": "callback", "help": "A scheduler for tests",
  "cluster": true, "default-if-env": "TEST_CLUSTER_COUNT"
});

static int32_t number(const char* variable) {
  const char* text = getenv(variable);
  return text == NULL ? 0 : (int32_t)strtol(text, NULL, 10);
}

static dsh_error* discover(void* self, dsh_placement* placement) {
  (void)self;
  placement->process_count = number("TEST_CLUSTER_COUNT");
  placement->process = number("TEST_CLUSTER_PROCESS");
  placement->local_count = number("TEST_CLUSTER_LOCAL_COUNT");
  placement->local_process = placement->local_count > 1 ? placement->process : 0;
  placement->port = number("TEST_CLUSTER_PORT");
  placement->host = "127.0.0.1";
  placement->job_id = getenv("TEST_CLUSTER_JOB");
  placement->cores = number("TEST_CLUSTER_CORES");
  placement->restarted = number("TEST_CLUSTER_RESTARTED");
  return NULL;
}

static uint64_t subscriptions(void* self) {
  (void)self;
  return 0;
}

static dsh_error* on_event(void* self, const dsh_event* event) {
  (void)self;
  (void)event;
  return NULL;
}

static dsh_error* create(const dsh_host* host, void** self) {
  *self = (void*)host;
  return NULL;
}

static void destroy(void* self) { (void)self; }

static const void* get_interface(void* self, const char* id) {
  (void)self;
  static const dsh_cluster cluster = {DSH_CLUSTER_SIZE, discover};
  static const dsh_callback callback = {DSH_CALLBACK_SIZE, subscriptions, on_event};
  if (strcmp(id, DSH_CLUSTER) == 0) return &cluster;
  return strcmp(id, DSH_CALLBACK) == 0 ? &callback : NULL;
}

DSH_ENTRY {
  static const dsh_plugin plugin = {DSH_PLUGIN_SIZE, create, destroy, get_interface};
  return &plugin;
}
