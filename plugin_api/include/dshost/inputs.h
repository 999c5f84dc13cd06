/* Since 1.1. A model offers this if it can make a batch from raw inputs, such as sentences or the
 * bytes of image files. A program that calls the packed model may then pass those (dshost/infer.h).
 */
#ifndef DSHOST_INPUTS_H
#define DSHOST_INPUTS_H

#include <dshost/data.h>

#define DSH_INPUTS "dshost.inputs/1"

typedef struct dsh_inputs {
  uint32_t size;
  /* [main] As dsh_data's `load`, with an input and its length in bytes for each of the keys, which
   * count from 0. No split has been opened. */
  dsh_error* (*load)(void* self, const dsh_batch_request* request, const char* const* inputs,
                     const uint64_t* lengths);
} dsh_inputs;
#define DSH_INPUTS_SIZE DSH_SIZE_TO(dsh_inputs, load)

#endif
