/* A model without weights, since C cannot make a tensor. It predicts its input. */
#define NAME "echo"
#include <dshost/model.h>

#include "common.h"

static int32_t unit;

static dsh_error* build(void* self, const dsh_builder* builder, dsh_model_traits* traits) {
  traits->flops_per_weight = 3;
  TRY(builder->begin_unit(builder, "empty", &unit));
  return builder->end_unit(builder);
}

static dsh_error* step(void* self, const dsh_step* batch) {
  static const char* const words[] = {"zero", "one", "two", "three", "four"};
  const char* texts[5];
  double keys = 0;
  for (uint64_t i = 0; i < batch->sample_count; ++i) {
    texts[i] = words[batch->keys[i] - 100];
    keys += (double)batch->keys[i];
  }
  note("step %d %d %d %" PRIu64, batch->split, batch->pass, batch->filler, batch->sample_count);
  TRY(batch->enter_unit(batch, unit, NULL, 0));
  TRY(batch->leave_unit(batch, unit, NULL, 0));
  for (uint64_t i = 0; i < batch->tensor_count; ++i) {
    TRY(batch->output_tensor(batch, batch->tensor_names[i], batch->tensors[i]));
  }
  TRY(batch->output_texts(batch, "word", texts));
  return batch->add_metric(batch, "key", (dsh_number){NULL, keys},
                           (dsh_number){NULL, (double)batch->sample_count});
}

static const void* get_interface(void* self, const char* id) {
  static const dsh_model model = {DSH_MODEL_SIZE, build, step};
  OFFER(DSH_MODEL, model);
  return NULL;
}

DSH_MANIFEST({
  "name": "echo", "kind": "model", "help": "Predicts its input", "data": "ramp",
  "defaults": {"batch-size": 3}
});
