/* A strategy for evaluation alone, since C cannot run backward. */
#define NAME "whole"
#include <dshost/strategy.h>

#include "common.h"

enum { MOST = 16 };
static dsh_slice slices[MOST];
static const dsh_slice* pointers[MOST];
static uint64_t count;

static dsh_error* add_unit(void* self, const dsh_unit* unit) {
  note("unit %d %" PRIu64, unit->id, unit->count);
  for (uint64_t i = 0; i < unit->count && count < MOST; ++i, ++count) {
    note("%s %d", unit->weights[i]->name, unit->passes[i]);
    slices[count] = (dsh_slice){DSH_SLICE_SIZE, 1, count, 0, unit->tensors[i], NULL};
    pointers[count] = &slices[count];
  }
  return NULL;
}

static dsh_error* start(void* self, const dsh_slice* const** result, uint64_t* result_count) {
  *result = pointers;
  *result_count = count;
  return NULL;
}

static dsh_error* refuse(void) { return host->make_error(DSH_ERROR_USAGE, "it cannot train"); }
static dsh_error* backward(void* self, const dsh_backward* request) { return refuse(); }
static dsh_error* with_tensor(void* self, int32_t pass, dsh_tensor* tensor) { return refuse(); }
static dsh_error* end_pass(void* self, int32_t pass, int32_t updated) { return refuse(); }

static dsh_error* written(void* self, uint64_t weight) {
  note("written %" PRIu64, weight);
  return NULL;
}

static dsh_error* cross(void* self, int32_t unit, dsh_tensor** tensors, uint64_t tensor_count) {
  note("cross %d %" PRIu64, unit, tensor_count);
  return NULL;
}

static const void* get_interface(void* self, const char* id) {
  static const dsh_strategy strategy = {DSH_STRATEGY_SIZE, 0,        add_unit, start,   backward, with_tensor,
                                        with_tensor,       end_pass, NULL,     written, cross,    cross};
  OFFER(DSH_STRATEGY, strategy);
  return NULL;
}

DSH_MANIFEST({"name": "whole", "kind": "strategy", "help": "Only evaluates", "ranks": "one"});
