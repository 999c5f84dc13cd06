/* Logs one item of each kind of media, and notes those that it receives. */
#define NAME "album"
#include <dshost/callback.h>
#include <dshost/media.h>

#include "common.h"

static dsh_error* on_event(void* self, const dsh_event* event) {
  if (event->flags & DSH_FLAG_RESUMED) return NULL;
  const dsh_media* media = host->get_service(host, DSH_MEDIA);
  static const float values[] = {0, 0.25F, 0.5F, 0.5F, 0.75F, 1};
  static const int64_t shape[] = {2, 3};
  const dsh_array array = {DSH_ARRAY_SIZE, NULL, DSH_ARRAY_F32, values, 2, shape};
  if (!media->wanted(media, DSH_MEDIA_IMAGE)) return NULL;
  TRY(media->log_text(media, DSH_MEDIA_RANK_0, "words", "hello", 5));
  TRY(media->log_image(media, DSH_MEDIA_RANK_0, "picture", &array));
  TRY(media->log_audio(media, DSH_MEDIA_RANK_0, "sound", &array, 8000));
  TRY(media->log_histogram(media, DSH_MEDIA_RANK_0, "spread", &array));
  return media->log_scalar(media, DSH_MEDIA_EVERY_RANK, "number", 0.5 + run->rank);
}

static dsh_error* receive(void* self, const dsh_media_item* item) {
  const dsh_histogram* histogram = item->histogram;
  switch (item->kind) {
    case DSH_MEDIA_TEXT: note("%s %.*s", item->name, (int)item->length, item->data); break;
    case DSH_MEDIA_IMAGE:
      note("%s %s %dx%dx%d", item->name, item->content_type, item->width, item->height,
           item->channels);
      break;
    case DSH_MEDIA_AUDIO:
      note("%s %.4s %d %" PRId64 " %d", item->name, item->data, item->channels, item->frames,
           item->sample_rate);
      break;
    case DSH_MEDIA_HISTOGRAM:
      note("%s %" PRIu64 " %" PRId64 " %g %g %" PRId64, item->name, histogram->bucket_count,
           histogram->count, histogram->sum, histogram->edges[32], histogram->counts[32]);
      break;
    case DSH_MEDIA_SCALAR:
      note("%s %d %" PRId64 " %g", item->name, item->rank, item->step, item->value);
      break;
  }
  return NULL;
}

static uint64_t subscriptions(void* self) { return DSH_EVENT_BIT(DSH_EVENT_RUN_START); }
static uint64_t kinds(void* self) { return DSH_MEDIA_ALL_KINDS; }

static const void* get_interface(void* self, const char* id) {
  static const dsh_callback callback = {DSH_CALLBACK_SIZE, subscriptions, on_event};
  static const dsh_media_sink sink = {DSH_MEDIA_SINK_SIZE, kinds, receive};
  OFFER(DSH_CALLBACK, callback);
  OFFER(DSH_MEDIA_SINK, sink);
  return NULL;
}

DSH_MANIFEST({"name": "album", "kind": "callback", "help": "Logs and receives media"});
