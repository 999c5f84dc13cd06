/* A schedule. */
#define NAME "countdown"
#include <dshost/schedule.h>

#include "common.h"

static dsh_error* rate(void* self, const dsh_schedule_point* point, double* result) {
  *result = point->base_rate * (double)(point->total - point->done);
  return NULL;
}

static const void* get_interface(void* self, const char* id) {
  static const dsh_schedule schedule = {DSH_SCHEDULE_SIZE, rate};
  OFFER(DSH_SCHEDULE, schedule);
  return NULL;
}

DSH_MANIFEST({"name": "countdown", "kind": "schedule", "help": "The rate times the steps left"});
