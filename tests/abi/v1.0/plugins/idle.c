/* An optimizer that only looks, since C cannot change a tensor. */
#define NAME "idle"
#include <dshost/optimizer.h>

#include "common.h"

static const char* slot_name(void* self, uint64_t slot) { return slot == 0 ? "unused" : NULL; }

static dsh_error* update(void* self, const dsh_update* given) {
  double sums[3] = {0};
  for (uint64_t i = 0; i < given->count; ++i) {
    dsh_tensor* const tensors[] = {given->values[i], given->gradients[i], given->slots[i]};
    for (int j = 0; j < 3; ++j) {
      double sum;
      TRY(total(tensors[j], &sum));
      sums[j] += sum;
    }
  }
  note("update %" PRId64 " %d %g %" PRIu64 " %d %.9g %.9g %g", given->number, given->decay,
       given->rate, given->count, given->skip != NULL, sums[0], sums[1], sums[2]);
  return NULL;
}

static const void* get_interface(void* self, const char* id) {
  /* `obeys_skip` lies beyond the size, so the host must take it for zero. */
  static const dsh_optimizer optimizer = {DSH_SIZE_TO(dsh_optimizer, update), slot_name, update, 1};
  OFFER(DSH_OPTIMIZER, optimizer);
  return NULL;
}

DSH_MANIFEST({"name": "idle", "kind": "optimizer", "help": "Changes nothing"});
