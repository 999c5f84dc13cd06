/* A callback in plain C that logs media: a histogram of each parameter after each evaluation.
 *
 *   cc -shared -fPIC -I ../include histograms.c -o histograms.so */
#include <dshost/callback.h>
#include <dshost/manifest.h>
#include <dshost/media.h>
#include <dshost/weights.h>
#include <string.h>

static dsh_error* on_event(void* self, const dsh_event* event) {
  const dsh_host* host = self;
  const dsh_media* media = host->get_service(host, DSH_MEDIA);
  const dsh_weights* weights = host->get_service(host, DSH_WEIGHTS);
  /* Both are alike on all ranks, so all or none of them read the weights. */
  if (event->flags != 0 || !media->wanted(media, DSH_MEDIA_HISTOGRAM)) return NULL;

  for (uint64_t i = 0; i < weights->count(weights); ++i) {
    const dsh_weight* weight = weights->describe(weights, i);
    if (weight->flags & DSH_WEIGHT_BUFFER) continue;
    dsh_array values = {.size = DSH_ARRAY_SIZE};
    dsh_error* error = weights->read(weights, i, &values.tensor);
    if (error) return error;
    error = media->log_histogram(media, DSH_MEDIA_RANK_0, weight->name, &values);
    weights->release(values.tensor);
    if (error) return error;
  }
  return NULL;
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
DSH_MANIFEST({"name": "histograms", "kind": "callback", "help": "Logs each parameter's histogram"});
