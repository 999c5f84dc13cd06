/* An accelerator: the device, its kernels and its collectives. It is made before any other plugin
 * and before the first tensor. All functions are [main]. */
#ifndef DSHOST_ACCELERATOR_H
#define DSHOST_ACCELERATOR_H

#include <dshost/group.h>

#define DSH_ACCELERATOR "dshost.accelerator/1"

/* Where the ranks meet: a c10d TCPStore. */
typedef struct dsh_rendezvous {
  uint32_t size;
  int32_t port;
  const char* host;
  int32_t serves;      /* this rank hosts the store, on `listen_fd` */
  int32_t listen_fd;   /* a listening socket that the store takes over */
  int32_t single_node; /* every rank is on this machine: listen on loopback only */
  double timeout_seconds;
} dsh_rendezvous;
#define DSH_RENDEZVOUS_SIZE DSH_SIZE_TO(dsh_rendezvous, timeout_seconds)

typedef struct dsh_accelerator {
  uint32_t size;
  /* This rank's device, as LibTorch names it. Lives as long as the plugin. */
  const char* (*device)(void* self);
  /* Names whatever decides how results round: hardware, kernel libraries. A resume under another
   * description warns that it is not bit for bit. Lives as long as the plugin. */
  const char* (*kernels)(void* self);
  /* [collective] Only with several ranks. The group lives as long as the plugin. */
  dsh_error* (*connect)(void* self, const dsh_rendezvous* rendezvous, const dsh_group** group);
  /* Optional. Waits until the device is idle. */
  dsh_error* (*synchronize)(void* self);
} dsh_accelerator;
#define DSH_ACCELERATOR_SIZE DSH_SIZE_TO(dsh_accelerator, synchronize)

#endif
