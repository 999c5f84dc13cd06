/* Data for the toy model: 24 samples to train on, and a stream of 5 in each other split. */
#define NAME "ramp"
#include <dshost/data.h>

#include "common.h"

static dsh_error* prepare(void* self) {
  note("prepare");
  return NULL;
}

static dsh_error* open_split(void* self, int32_t split, dsh_split* info) {
  info->samples = split == DSH_SPLIT_TRAIN ? 24 : DSH_STREAM;
  return NULL;
}

static dsh_error* scan(void* self, int32_t split, int64_t* cursor, int64_t* keys, uint64_t* count) {
  uint64_t found = 0;
  while (found < *count && *cursor < 5) keys[found++] = 100 + (*cursor)++;
  *count = found;
  return NULL;
}

static dsh_error* load(void* self, const dsh_batch_request* request) {
  const int64_t shape[] = {(int64_t)request->count, 8};
  void *x, *y;
  TRY(request->allocate(request, "x", "F32", shape, 2, &x));
  TRY(request->allocate(request, "y", "I64", shape, 1, &y));
  for (uint64_t i = 0; i < request->count; ++i) {
    const int64_t key = request->keys[i];
    for (int j = 0; j < 8; ++j) ((float*)x)[i * 8 + j] = (float)(dsh_mix(key, j) % 16) / 8 - 1;
    ((int64_t*)y)[i] = key % 4;
  }
  return NULL;
}

static const void* get_interface(void* self, const char* id) {
  static const dsh_data data = {DSH_DATA_SIZE, prepare, open_split, load, scan};
  OFFER(DSH_DATA, data);
  return NULL;
}

DSH_MANIFEST({"name": "ramp", "kind": "data", "help": "Made-up samples"});
