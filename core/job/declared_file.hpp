#pragma once

#include <cstdint>
#include <string>

namespace dshost {

// An entry of a manifest's "files"; see dshost/directory.h.
struct DeclaredFile {
  int32_t kind = 0;
  std::string path;
  std::string index;  // empty unless it is a collection
  // A file of the user's may have the same name. It is the plugin's only if a path in the directory
  // matches this shell pattern, in which `*` also stands for slashes. Empty if the name is enough.
  std::string sign;
};

}  // namespace dshost
