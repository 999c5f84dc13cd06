/* A callback in plain C: adds the 2-norm of all parameters to each evaluation's metrics.
 *
 *   cc -shared -fPIC -I ../include weight_norm.c -lm -o weight_norm.so */
#include <dlpack/dlpack.h>
#include <dshost/callback.h>
#include <dshost/manifest.h>
#include <dshost/weights.h>
#include <math.h>
#include <string.h>

static dsh_error* on_event(void* self, const dsh_event* event) {
  if (event->flags & (DSH_FLAG_SANITY | DSH_FLAG_INTERRUPTED)) return NULL; /* no row follows */
  const dsh_host* host = self;
  const dsh_weights* weights = host->get_service(host, DSH_WEIGHTS);
  double squares = 0;
  for (uint64_t i = 0; i < weights->count(weights); ++i) {
    const dsh_weight* weight = weights->describe(weights, i);
    if (weight->flags & DSH_WEIGHT_BUFFER) continue;
    dsh_tensor* tensor = NULL;
    DLManagedTensor* view = NULL;
    dsh_error* error = weights->read(weights, i, &tensor); /* collective: every rank reads */
    if (error) return error;
    error = weights->view(weights, tensor, &view);
    weights->release(tensor);
    if (error) return error;
    const DLTensor* array = &view->dl_tensor;
    if (array->dtype.code == kDLFloat && array->dtype.bits == 32) { /* a frozen one may not be */
      const float* values = (const float*)((const char*)array->data + array->byte_offset);
      for (int64_t j = 0; j < weight->elements; ++j) squares += (double)values[j] * values[j];
    }
    view->deleter(view);
  }
  const dsh_run* run = host->get_service(host, DSH_RUN);
  return run->log_metric(run, "weight_norm", sqrt(squares), 1);
}

static uint64_t subscriptions(void* self) {
  (void)self;
  return DSH_EVENT_BIT(DSH_EVENT_EVAL_END);
}

static dsh_error* create(const dsh_host* host, void** self) {
  *self = (void*)host; /* all the state that this plugin needs */
  return NULL;
}

static const void* get_interface(void* self, const char* id) {
  static const dsh_callback callback = {
      .size = DSH_CALLBACK_SIZE, .subscriptions = subscriptions, .on_event = on_event};
  (void)self;
  return strcmp(id, DSH_CALLBACK) == 0 ? &callback : NULL;
}

static const dsh_plugin plugin = {
    .size = DSH_PLUGIN_SIZE, .create = create, .get_interface = get_interface};
DSH_ENTRY { return &plugin; }
DSH_MANIFEST({"name": "weight_norm", "kind": "callback", "help": "Logs the parameters' norm"});
