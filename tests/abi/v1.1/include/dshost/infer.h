/* Since 1.1. Calls a model that `dshost pack` has written, from a program of your own. Link with
 * libdshost-infer: dshost::infer in CMake, dshost-infer in pkg-config. dshost/infer.hpp wraps this
 * for C++. The program needs no LibTorch of its own to compile.
 *
 * A function that can fail returns 0, or else DSH_ERROR_USAGE or DSH_ERROR_FAILURE, and
 * dshost_last_error then says why. Any number of threads may call one model at once.
 */
#ifndef DSHOST_INFER_H
#define DSHOST_INFER_H

#include <dshost/plugin.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

typedef struct dsh_predictor dsh_predictor;
typedef struct dsh_outputs dsh_outputs;

/* A named array in row-major order, whose first dimension counts the samples. */
typedef struct dsh_named_array {
  uint32_t size;
  const char* name;
  /* A safetensors name: "F32", "I64", "U8", ... An output may also be "TEXT", and then holds a
   * `const char*` for each sample. Outputs of 16-bit floats are widened to "F32". */
  const char* dtype;
  uint64_t dimensions;
  const int64_t* shape;
  const void* data;
} dsh_named_array;
#define DSH_NAMED_ARRAY_SIZE DSH_SIZE_TO(dsh_named_array, data)

/* Checks the folder's files, and loads and runs the code in it. `settings` is NULL, or a list that
 * ends in NULL of texts such as "threads=1", with the names of `dshost predict`'s options. */
int32_t dshost_open(const char* folder, const char* const* settings, dsh_predictor** predictor);
/* No call may be under way. Outputs stay valid. */
void dshost_close(dsh_predictor* predictor);

/* The text of the folder's pack.json. It lives as long as the predictor. */
const char* dshost_describe(const dsh_predictor* predictor);

/* Runs the model on a batch of the tensors that its step reads. They are copied. */
int32_t dshost_predict(dsh_predictor* predictor, const dsh_named_array* const* inputs,
                       uint64_t count, dsh_outputs** outputs);
/* The same on a raw input for each sample, such as a sentence, if the model offers
 * dshost/inputs.h. `lengths` counts bytes, and may be NULL if each input ends in a zero byte. */
int32_t dshost_predict_raw(dsh_predictor* predictor, const char* const* inputs,
                           const uint64_t* lengths, uint64_t count, dsh_outputs** outputs);

/* An output by its number or its name, or NULL if there is none. It lives as long as `outputs`. */
const dsh_named_array* dshost_output_at(const dsh_outputs* outputs, uint64_t index);
const dsh_named_array* dshost_output_named(const dsh_outputs* outputs, const char* name);
void dshost_free_outputs(dsh_outputs* outputs);

/* The message of this thread's latest failure. It lives until the thread's next one. */
const char* dshost_last_error(void);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif

#endif
