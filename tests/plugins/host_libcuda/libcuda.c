/* Stands in for the CUDA driver, with TEST_GPUS devices. A negative count is an error to give. */
#include <stdlib.h>
#include <unistd.h>

enum { kSuccess = 0, kNotInitialized = 3, kNoDevice = 100 };

static int devices = 0;
static pid_t initialised_in = 0;

/* NOLINTBEGIN(readability-identifier-naming): the driver's own names */
__attribute__((visibility("default"))) int cuInit(unsigned flags) {
  (void)flags;
  /* As the real driver does in a process that was forked after this call. */
  if (initialised_in != 0 && initialised_in != getpid()) return kNotInitialized;
  initialised_in = getpid();
  const char* count = getenv("TEST_GPUS");
  if (count == NULL) abort(); /* a broken driver */
  devices = (int)strtol(count, NULL, 10);
  if (devices < 0) return -devices;
  return devices > 0 ? kSuccess : kNoDevice;
}

__attribute__((visibility("default"))) int cuDeviceGetCount(int* count) {
  *count = devices;
  return devices > 0 ? kSuccess : kNotInitialized;
}
/* NOLINTEND(readability-identifier-naming) */
