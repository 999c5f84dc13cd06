/* Samples. A model offers this interface itself, or leaves it to a plugin of kind "data".
 *
 * A sample is known by a 64-bit key: its index, or for a stream whatever `scan` returned. The core
 * decides which keys go to which rank and step, so the plugin knows nothing of order or ranks.
 */
#ifndef DSHOST_DATA_H
#define DSHOST_DATA_H

#include <dshost/run.h>

#define DSH_DATA "dshost.data/1"

#define DSH_STREAM INT64_C(-1)

/* The caller sets `size` and zeroes the rest. */
typedef struct dsh_split {
  uint32_t size;
  int64_t samples; /* 0 if there is no such split, DSH_STREAM if its length is unknown */
  /* Optional: each sample's length, for batching by --data.frames. Lives as long as the plugin. */
  const int32_t* lengths;

  /* Since 1.1, so write them only if `size` reaches them. All are optional, live as long as the
   * plugin, and are not for streams. */

  /* Training only: how often each sample is drawn, relative to the others. 0 means never. */
  const double* weights;
  /* Training only: each sample's class, as any number, for --data.balance-classes. */
  const int32_t* classes;

  /* Named parts of the split. In training they are what --data.mix mixes. In validation and test
   * each is a set with metrics of its own, such as val/NAME/loss. `predict` ignores them. A name is
   * not empty, and holds no comma, equals sign or control character. */
  uint64_t source_count;
  const char* const* source_names;
  /* One of these two says which samples each source has. */
  const int64_t* source_sizes; /* for each source, if their keys follow each other */
  const int32_t* sources;      /* for each sample, an index into `source_names` */
} dsh_split;
#define DSH_SPLIT_SIZE DSH_SIZE_TO(dsh_split, sources)

/* Its functions are for the thread that runs `load`, until that returns. */
typedef struct dsh_batch_request dsh_batch_request;
struct dsh_batch_request {
  uint32_t size;
  int32_t split;
  int64_t epoch; /* 0 outside training */
  /* Draw a sample's randomness from `seeds`, or without those from dsh_mix(seed, key), and never
   * from a global generator. */
  uint64_t seed;
  uint64_t count; /* at least 1 */
  const int64_t* keys;

  /* Adds a CPU tensor to the batch. */
  dsh_error* (*add)(const dsh_batch_request* request, const char* name, dsh_tensor* tensor);
  /* Adds an uninitialised row-major tensor, to be filled before `load` returns. `dtype` is a
   * safetensors name: "F32", "I64", "U8", ... */
  dsh_error* (*allocate)(const dsh_batch_request* request, const char* name, const char* dtype,
                         const int64_t* shape, uint64_t dimensions, void** data);

  /* Since 1.1. NULL unless an epoch can hold a key more than once. Then it has a seed for each of
   * `keys`, which differs between two draws of one key even within a step. */
  const uint64_t* seeds;
};
#define DSH_BATCH_REQUEST_SIZE DSH_SIZE_TO(dsh_batch_request, seeds)

typedef struct dsh_data {
  uint32_t size;
  /* [main] Optional. Runs on one rank of each node while the others wait: download, unpack. */
  dsh_error* (*prepare)(void* self);
  /* [main] At most once a split, after `prepare`, and before any `load` or `scan`. */
  dsh_error* (*open)(void* self, int32_t split, dsh_split* info);
  /* [loader] */
  dsh_error* (*load)(void* self, const dsh_batch_request* request);
  /* [loader] Only streams need it. Writes the keys of up to *count samples from *cursor on,
   * then updates both. Fewer than asked means the end. A cursor starts at 0 and is all that a
   * checkpoint keeps, so the same cursor must give the same keys, on every rank. */
  dsh_error* (*scan)(void* self, int32_t split, int64_t* cursor, int64_t* keys, uint64_t* count);
  /* [loader] Since 1.1. Optional. What to call a sample in an error message, such as
   * "train.csv, line 12". The text must live until the next call, and may be NULL or empty. */
  dsh_error* (*name_sample)(void* self, int32_t split, int64_t key, const char** name);
} dsh_data;
#define DSH_DATA_SIZE DSH_SIZE_TO(dsh_data, name_sample)

/* Derives a seed from a seed and a number, with SplitMix64's finaliser. It will never change. */
static inline uint64_t dsh_mix(uint64_t seed, uint64_t number) {
  uint64_t bits = seed + (number + 1) * UINT64_C(0x9e3779b97f4a7c15);
  bits = (bits ^ (bits >> 30)) * UINT64_C(0xbf58476d1ce4e5b9);
  bits = (bits ^ (bits >> 27)) * UINT64_C(0x94d049bb133111eb);
  return bits ^ (bits >> 31);
}

#endif
