/* An accelerator for one rank, and a scheduler. */
#define NAME "bare"
#include <dshost/accelerator.h>
#include <dshost/cluster.h>

#include "common.h"

static const char* device(void* self) { return "cpu"; }
static const char* kernels(void* self) { return "whatever LibTorch has"; }

static dsh_error* connect_ranks(void* self, const dsh_rendezvous* where, const dsh_group** group) {
  return host->make_error(DSH_ERROR_USAGE, where->single_node ? "one rank only" : "one node only");
}

static dsh_error* synchronize(void* self) {
  static int noted;
  if (!noted++) note("synchronize");
  return NULL;
}

static dsh_error* discover(void* self, dsh_placement* placement) {
  placement->process_count = 1;
  placement->job_id = placement->is_placed ? "placed" : "job-7";
  return NULL;
}

static const void* get_interface(void* self, const char* id) {
  static const dsh_accelerator accelerator = {DSH_ACCELERATOR_SIZE, device, kernels, connect_ranks,
                                              synchronize};
  static const dsh_cluster cluster = {DSH_CLUSTER_SIZE, discover};
  OFFER(DSH_ACCELERATOR, accelerator);
  OFFER(DSH_CLUSTER, cluster);
  return NULL;
}

DSH_MANIFEST({"name": "bare", "kind": "accelerator", "help": "Plain LibTorch", "cluster": true});
