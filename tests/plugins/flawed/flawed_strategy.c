/* The strategy template, with one mistake in its arithmetic. */
#include <dlpack/dlpack.h>
#include <dshost/manifest.h>
#include <dshost/run.h>
#include <dshost/strategy.h>

#include "inner.h"

DSH_MANIFEST({
  "name": "flawed_strategy", "kind": "strategy",
  "help": "Breaks one rule, for tests of `dshost check`",
  "options": [
    {"name": "inner", "type": "path", "required": true, "help": "my_strategy.so"},
    {"name": "flaw", "type": "string", "required": true, "help": "See flawed_strategy.c"}
  ]
});

static dsh_strategy sound;
static const dsh_host* host;
static const dsh_slice* const* slices;

static int is_adamw(void) {
  dsh_option name = {.size = DSH_OPTION_SIZE};
  return !host->setting(host, "optim.name", &name) && strcmp(name.text, "adamw") == 0;
}

static dsh_error* start(void* self, const dsh_slice* const** made, uint64_t* count) {
  dsh_error* error = sound.start(self, made, count);
  slices = *made;
  return error;
}

static dsh_error* reduce(void* self, int32_t pass, dsh_tensor* tally) {
  dsh_error* error = sound.reduce(self, pass, tally);
  if (error || !has("negates-a-gradient")) return error;
  const dsh_weights* weights = host->get_service(host, DSH_WEIGHTS);
  DLManagedTensor* view = NULL;
  error = weights->view(weights, slices[0]->gradient, &view);
  if (error) return error;
  *(float*)view->dl_tensor.data *= -1;
  view->deleter(view);
  return NULL;
}

static dsh_error* backward(void* self, const dsh_backward* request) {
  const dsh_run* run = host->get_service(host, DSH_RUN);
  if (has("slacks-under-adamw") && is_adamw() && !request->last) return NULL;
  if (has("forgets-to-accumulate") && !request->last) return NULL;
  if (has("loses-rank-1") && run->rank == 1) return NULL;
  return sound.backward(self, request);
}

static dsh_error* end_pass(void* self, int32_t pass, int32_t updated) {
  return has("keeps-gradients") ? NULL : sound.end_pass(self, pass, updated);
}

static dsh_error* create(const dsh_host* given, void** self) {
  host = given;
  return create_inner(host, self);
}

static const void* get_interface(void* self, const char* id) {
  static dsh_strategy spoilt;
  const void* table = inner->get_interface(self, id);
  if (strcmp(id, DSH_STRATEGY) != 0) return table;
  spoilt = sound = *(const dsh_strategy*)table;
  spoilt.start = start;
  spoilt.reduce = reduce;
  spoilt.backward = backward;
  spoilt.end_pass = end_pass;
  return &spoilt;
}

static const dsh_plugin plugin = {DSH_PLUGIN_SIZE, create, NULL, get_interface};
DSH_ENTRY { return &plugin; }
