/* Weights, their slices, tensors as state, and collectives. It publishes one of the toy model's
 * biases in place of another of the same shape. */
#define NAME "scales"
#include <dshost/callback.h>
#include <dshost/group.h>

#include "common.h"

static uint64_t index_of(const char* name) {
  uint64_t index = 0;
  while (strcmp(weights->describe(weights, index)->name, name) != 0) ++index;
  return index;
}

static dsh_error* note_total(const char* label, dsh_tensor* tensor) {
  double sum = 0;
  if (tensor) TRY(total(tensor, &sum));
  TRY(run->sum_over_ranks(run, &sum, 1));
  note("%s %.9g", label, sum);
  return NULL;
}

static dsh_error* describe(void) {
  const dsh_weight* bias = weights->describe(weights, index_of("hidden.bias"));
  note("weights %" PRIu64 " %" PRId64 " %u %g", weights->count(weights), bias->elements, bias->flags,
       weights->flops_per_weight(weights));
  return NULL;
}

static dsh_error* publish(void) {
  dsh_tensor* tensor;
  int64_t offset;
  TRY(weights->read(weights, index_of("input.bias"), &tensor));
  TRY(weights->write(weights, index_of("hidden.bias"), tensor));
  weights->release(tensor);
  TRY(weights->read_slice(weights, index_of("output.bias"), &tensor, &offset));
  TRY(weights->write_slice(weights, index_of("output.bias"), tensor));
  weights->release(tensor);
  return NULL;
}

static dsh_error* save(const dsh_state* state) {
  const uint64_t index = index_of("hidden.weight");
  dsh_tensor* tensor;
  int64_t offset;
  TRY(weights->read_slice(weights, index, &tensor, &offset));
  if (tensor) TRY(state->put_slice(state, "slice", index, tensor));
  weights->release(tensor);
  TRY(weights->read(weights, index, &tensor));
  TRY(state->put_tensor(state, DSH_STATE_PER_RANK, "whole", tensor));
  TRY(state->put_tensor(state, DSH_STATE_PER_RANK, "spare", tensor));
  weights->release(tensor);
  return NULL;
}

static void receive(void* context, const void* data, uint64_t length) {
  note("%s %.*s", (const char*)context, (int)length, (const char*)data);
}

/* Tensors from a checkpoint are the only ones that C may change. */
static dsh_error* load(const dsh_state* state) {
  const dsh_group* group = host->get_service(host, DSH_GROUP);
  const dsh_group* same;
  dsh_tensor *slice, *whole, *spare;
  dsh_work* work;
  TRY(state->get_slice(state, "slice", index_of("hidden.weight"), &slice));
  TRY(note_total("slices", slice));
  TRY(state->get_tensor(state, DSH_STATE_PER_RANK, "whole", &whole));
  TRY(state->get_tensor(state, DSH_STATE_PER_RANK, "spare", &spare));
  TRY(group->sum(group, whole, &work));
  TRY(group->wait(group, work));
  TRY(note_total("summed", whole));
  TRY(group->split(group, 0, group->rank, group->world_size, &same));
  TRY(same->broadcast(same, same->rank == 1 ? whole : spare, 1, &work));
  TRY(same->wait(same, work));
  TRY(note_total("broadcast", spare));
  if (group->rank == 1) return group->post(group, "scales", "hello", 5);
  return group->take(group, "scales", receive, "mail");
}

static dsh_error* on_event(void* self, const dsh_event* event) {
  dsh_tensor* gradient;
  switch (event->type) {
    case DSH_EVENT_RUN_START: return describe();
    case DSH_EVENT_PUBLISH: return publish();
    case DSH_EVENT_SAVE: return save(event->state);
    case DSH_EVENT_LOAD: return load(event->state);
    case DSH_EVENT_BEFORE_UPDATE:
      TRY(weights->gradient(weights, index_of("hidden.weight"), &gradient));
      TRY(note_total("gradient", gradient));
      weights->release(gradient);
  }
  return NULL;
}

static uint64_t subscriptions(void* self) {
  return DSH_EVENT_BIT(DSH_EVENT_RUN_START) | DSH_EVENT_BIT(DSH_EVENT_PUBLISH) |
         DSH_EVENT_BIT(DSH_EVENT_SAVE) | DSH_EVENT_BIT(DSH_EVENT_LOAD) |
         DSH_EVENT_BIT(DSH_EVENT_BEFORE_UPDATE);
}

static uint64_t beyond_the_size(void* self) { __builtin_trap(); }

static const void* get_interface(void* self, const char* id) {
  /* To the host, this is a table from before its last field was added. */
  static const dsh_callback callback = {DSH_SIZE_TO(dsh_callback, on_event), subscriptions, on_event,
                                        beyond_the_size};
  OFFER(DSH_CALLBACK, callback);
  return NULL;
}

DSH_MANIFEST({"name": "scales", "kind": "callback", "help": "Weighs the weights"});
