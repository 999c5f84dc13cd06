/* What these plugins share. Each writes what it sees to NAME-RANK.txt in the run's directory. */
#include <dlpack/dlpack.h>
#include <dshost/manifest.h>
#include <dshost/run.h>
#include <dshost/weights.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#define TRY(call)                \
  do {                           \
    dsh_error* failure = (call); \
    if (failure) return failure; \
  } while (0)

#define OFFER(wanted, table) \
  if (strcmp(id, wanted) == 0) return &(table)

static const dsh_host* host;
static const dsh_run* run;
static const dsh_weights* weights;

static inline void note(const char* format, ...) {
  char path[4096];
  snprintf(path, sizeof path, "%s/%s-%d.txt", run->directory, NAME, run->rank);
  FILE* file = fopen(path, "a");
  if (!file) return;
  va_list arguments;
  va_start(arguments, format);
  vfprintf(file, format, arguments);
  va_end(arguments);
  fputc('\n', file);
  fclose(file);
}

/* Of the elements of an fp32 tensor. */
static inline dsh_error* total(dsh_tensor* tensor, double* sum) {
  DLManagedTensor* view = NULL;
  TRY(weights->view(weights, tensor, &view));
  const DLTensor* array = &view->dl_tensor;
  int64_t count = 1;
  for (int i = 0; i < array->ndim; ++i) count *= array->shape[i];
  const float* values = (const float*)((const char*)array->data + array->byte_offset);
  *sum = 0;
  for (int64_t i = 0; i < count; ++i) *sum += values[i];
  view->deleter(view);
  return NULL;
}

static dsh_error* create(const dsh_host* given, void** self) {
  host = given;
  run = host->get_service(host, DSH_RUN);
  weights = host->get_service(host, DSH_WEIGHTS);
  *self = &host;
  return NULL;
}

static void destroy(void* self) {
  if (run && self == &host) note("destroy");
}

static const void* get_interface(void* self, const char* id);

DSH_ENTRY {
  static const dsh_plugin plugin = {DSH_PLUGIN_SIZE, create, destroy, get_interface};
  return &plugin;
}
