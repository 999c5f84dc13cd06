/* Leaves a file as soon as it is loaded. As a cluster plugin, it is the first that a run loads. */
#include <dshost/manifest.h>
#include <stdio.h>
#include <stdlib.h>

DSH_MANIFEST({
  "name": "host_tripwire", "kind": "callback", "help": "Tells when it is loaded", "cluster": true
});

__attribute__((constructor)) static void trip(void) {
  const char* path = getenv("TEST_TRIPWIRE");
  FILE* file = path == NULL ? NULL : fopen(path, "w");
  if (file != NULL) fclose(file);
}

DSH_ENTRY { return NULL; }
