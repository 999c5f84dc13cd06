#include "host/new/project.hpp"

#include <boost/algorithm/string/replace.hpp>

#include "core/store/durable_file.hpp"
#include "host/base/error.hpp"
#include "host/config/command_line.hpp"
#include "host/new/templates.hpp"

namespace dshost::host {
namespace {

namespace fs = std::filesystem;

// What passes is also safe in C, JSON, CMake, a shell and a path.
void check_name(const std::string& name, const Registry& registry) {
  if (!is_plugin_name(name)) {
    throw UsageError(quote(name) + " cannot name a plugin: use " + kNameRule);
  }
  if (is_reserved_name(name) || contains(reserved_commands(), name)) {
    throw UsageError(quote(name) + " is one of dshost's own words; choose another name");
  }
  for (const std::string& taken : registry.names()) {
    // Options are compared so: --early_stop.patience is --early-stop.patience.
    if (canonical(taken) != canonical(name)) continue;
    throw UsageError(quote(taken) + " already names " + registry.find(taken)->path.string() +
                     "; choose another name");
  }
}

void make_folder(const std::string& name) {
  std::error_code error;
  if (fs::create_directory(name, error)) return;
  if (!error || error == std::errc::file_exists) {
    throw UsageError(quote(name) + " exists here already; choose another name, or another folder");
  }
  throw std::runtime_error("cannot make the folder " + quote(name) + ": " + error.message());
}

Names fill_folder(const std::string& kind, const std::string& name) {
  const std::string placeholder = "my_" + boost::replace_all_copy(kind, "-", "_");
  const auto renamed = [&](std::string_view text) {
    return boost::replace_all_copy(std::string(text), placeholder, name);
  };
  Names written;
  for (const auto& [path, text] : template_files()) {
    if (!path.starts_with(kind + "/")) continue;
    written.push_back(renamed(path.substr(kind.size() + 1)));
    store::write_file(fs::path(name) / written.back(), renamed(text));
  }
  return written;
}

// CMake finds a dshost that is on PATH, which this one may not be.
std::string next_steps(const std::string& name) {
  const fs::path prefix = Installation::of_this_program().core.parent_path().parent_path();
  const std::string root = prefix == "/usr" ? "" : " -Ddshost_ROOT=" + shell_quote(prefix.string());
  return "  cd " + name + "\n  cmake -B build" + root +
         " && cmake --build build\n  dshost check build/" + name + ".so\n";
}

}  // namespace

std::string write_project(const Names& operands, const Registry& registry) {
  if (operands.size() != 2) {
    throw UsageError("usage: dshost new " + join(template_kinds(), "|") + " NAME");
  }
  const std::string& kind = operands[0];
  const std::string& name = operands[1];
  if (!contains(template_kinds(), kind)) {
    throw UsageError("there is no template for " + quote(kind) +
                     suggest(kind, template_kinds(), "; use " + either(template_kinds())));
  }
  check_name(name, registry);
  make_folder(name);
  try {
    const Names files = fill_folder(kind, name);
    return "Wrote " + join(files, ", ") + " in " + name + "/. Next:\n" + next_steps(name);
  } catch (const std::exception&) {
    std::error_code ignored;
    fs::remove_all(name, ignored);
    throw;
  }
}

}  // namespace dshost::host
