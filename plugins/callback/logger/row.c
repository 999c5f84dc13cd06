#include "row.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "json.h"

static const char kOpening[] = "{\"step\": ";
static const char kClosing[] = "}\n";

typedef struct Row {
  const dsh_progress* progress;
  const dsh_event* metrics;
} Row;

static void put_opening(FILE* out, int64_t step, int64_t epoch) {
  fprintf(out, "%s%" PRId64 ", \"epoch\": %" PRId64, kOpening, step, epoch);
}

static void put_key(FILE* out, const char* name) {
  fputs(", ", out);
  json_string(out, name, strlen(name));
  fputs(": ", out);
}

static void put_number(FILE* out, const char* name, double value) {
  put_key(out, name);
  json_number(out, value);
}

static void put_text(FILE* out, const char* name, const char* text) {
  put_key(out, name);
  json_string(out, text, strlen(text));
}

static void put_row(FILE* out, const void* subject) {
  const Row* row = subject;
  put_opening(out, row->progress->step, row->progress->epoch);
  for (uint64_t i = 0; i < row->metrics->metric_count; ++i) {
    const char* name = row->metrics->metric_names[i];
    /* A second "step" or "epoch" would hide the row's own from most parsers. */
    if (strcmp(name, "step") == 0) name = "logged/step";
    if (strcmp(name, "epoch") == 0) name = "logged/epoch";
    put_number(out, name, row->metrics->metric_values[i]);
  }
  fputs(kClosing, out);
}

char* format_row(const dsh_progress* progress, const dsh_event* metrics) {
  return json_line(put_row, &(Row){progress, metrics});
}

static void put_histogram(FILE* out, const dsh_histogram* histogram) {
  fputs(", \"edges\": [", out);
  for (uint64_t i = 0; histogram->bucket_count > 0 && i <= histogram->bucket_count; ++i) {
    if (i > 0) fputs(", ", out);
    json_number(out, histogram->edges[i]);
  }
  fputs("], \"counts\": [", out);
  for (uint64_t i = 0; i < histogram->bucket_count; ++i) {
    fprintf(out, "%s%" PRId64, i > 0 ? ", " : "", histogram->counts[i]);
  }
  fprintf(out, "], \"non_finite\": %" PRId64, histogram->non_finite);
  put_number(out, "sum", histogram->sum);
  put_number(out, "sum_of_squares", histogram->sum_of_squares);
}

static void put_contents(FILE* out, const dsh_media_item* item) {
  switch (item->kind) {
    case DSH_MEDIA_TEXT:
      fputs(", \"kind\": \"text\", \"text\": ", out);
      json_string(out, item->data, item->length);
      break;
    case DSH_MEDIA_IMAGE:
      put_text(out, "kind", "image");
      put_text(out, "file", item->file_name);
      put_number(out, "width", item->width);
      put_number(out, "height", item->height);
      put_number(out, "channels", item->channels);
      break;
    case DSH_MEDIA_AUDIO:
      put_text(out, "kind", "audio");
      put_text(out, "file", item->file_name);
      put_number(out, "sample_rate", item->sample_rate);
      put_number(out, "frames", (double)item->frames);
      put_number(out, "channels", item->channels);
      break;
    case DSH_MEDIA_HISTOGRAM:
      put_text(out, "kind", "histogram");
      put_histogram(out, item->histogram);
      break;
    default:
      put_text(out, "kind", "scalar");
      put_number(out, "value", item->value);
  }
}

static void put_media_row(FILE* out, const void* subject) {
  const dsh_media_item* item = subject;
  put_opening(out, item->step, item->epoch);
  fprintf(out, ", \"time\": %.3f", item->time);
  put_text(out, "name", item->name);
  if (item->from == DSH_MEDIA_EVERY_RANK) put_number(out, "rank", item->rank);
  put_contents(out, item);
  fputs(kClosing, out);
}

char* format_media_row(const dsh_media_item* item) { return json_line(put_media_row, item); }

int64_t step_of_row(const char* line) {
  if (strncmp(line, kOpening, strlen(kOpening)) != 0) return -1;
  if (strcmp(line + strlen(line) - strlen(kClosing), kClosing) != 0) return -1;
  char* end = NULL;
  const int64_t step = strtoll(line + strlen(kOpening), &end, 10);
  return *end == ',' ? step : -1;
}

bool next_field(const char** cursor, Field* field) {
  const char* at = strchr(*cursor, '"');
  if (at == NULL) return false;
  field->name = ++at;
  while (*at != '"' && *at != '\0') at += *at == '\\' && at[1] != '\0' ? 2 : 1;
  if (strncmp(at, "\": ", 3) != 0) return false;
  field->name_length = (size_t)(at - field->name);
  field->value = at + 3;
  field->value_length = strcspn(field->value, ",}");
  *cursor = field->value + field->value_length;
  return true;
}
