/* The model template, with data that depends on what no checkpoint holds. */
#include <dshost/data.h>
#include <dshost/manifest.h>
#include <unistd.h>

#include "inner.h"

DSH_MANIFEST({
  "name": "flawed_model", "kind": "model", "help": "Breaks one rule, for tests of `dshost check`",
  "options": [
    {"name": "inner", "type": "path", "required": true, "help": "my_model.so"},
    {"name": "flaw", "type": "choice", "choices": ["counts-batches", "draws-on-pid"],
     "required": true, "help": "What else decides a sample"},
    {"name": "width", "type": "int", "default": 4, "help": "For the inner model"}
  ]
});

static dsh_data sound;

static dsh_error* load(void* self, const dsh_batch_request* request) {
  static int64_t batches;
  ((int64_t*)request->keys)[0] += has("counts-batches") ? ++batches : getpid();
  return sound.load(self, request);
}

static const void* get_interface(void* self, const char* id) {
  static dsh_data spoilt;
  const void* table = inner->get_interface(self, id);
  if (strcmp(id, DSH_DATA) != 0) return table;
  spoilt = sound = *(const dsh_data*)table;
  spoilt.load = load;
  return &spoilt;
}

static const dsh_plugin plugin = {DSH_PLUGIN_SIZE, create_inner, NULL, get_interface};
DSH_ENTRY { return &plugin; }
