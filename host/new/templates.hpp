// The files of host/new/templates, as the build found them.
#pragma once

#include <string_view>
#include <vector>

namespace dshost::host {

// In both, my_KIND stands for the plugin's name.
struct TemplateFile {
  std::string_view path;  // KIND/FILE
  std::string_view text;
};

std::vector<TemplateFile> template_files();

}  // namespace dshost::host
