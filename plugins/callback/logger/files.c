#include "files.h"

#include <errno.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static bool fits(int length) {
  if (length >= PATH_MAX) errno = ENAMETOOLONG;
  return length >= 0 && length < PATH_MAX;
}

bool join_path(Path path, const char* folder, const char* name) {
  return fits(snprintf(path, PATH_MAX, "%s/%s", folder, name));
}

bool make_parent(const char* path) {
  Path parent;
  return fits(snprintf(parent, sizeof parent, "%.*s", (int)(strrchr(path, '/') - path), path)) &&
         (mkdir(parent, 0777) == 0 || errno == EEXIST);
}

bool replace_file(const char* path, bool (*put)(FILE* out, const void* subject),
                  const void* subject) {
  Path partial;
  if (!fits(snprintf(partial, sizeof partial, "%s.partial", path))) return false;
  FILE* out = fopen(partial, "we");
  if (out == NULL) return false;
  const bool written = put(out, subject) && ferror(out) == 0;
  if (fclose(out) == 0 && written && rename(partial, path) == 0) return true;
  const int cause = errno;
  unlink(partial);
  errno = cause;
  return false;
}

bool keep_as_earlier(const char* path) {
  if (access(path, F_OK) != 0) return true;
  const char* extension = strrchr(path, '.');
  for (int number = 1;; ++number) {
    Path kept;
    if (!fits(snprintf(kept, sizeof kept, "%.*s.earlier-%d%s", (int)(extension - path), path,
                       number, extension))) {
      return false;
    }
    if (access(kept, F_OK) != 0) return rename(path, kept) == 0;
  }
}
