#include "host/load/library.hpp"

#include <dlfcn.h>

#include <boost/dll/shared_library.hpp>

#include "host/base/error.hpp"
#include "host/load/libtorch.hpp"

namespace dshost::host {
namespace {

namespace dll = boost::dll;

dll::shared_library open(const PluginFile& file) {
  // Threads, exit handlers and tensors' deleters may point into a plugin until the process ends.
  const auto never_unload = static_cast<dll::load_mode::type>(RTLD_NODELETE);
  std::error_code error;
  dll::shared_library library(file.library(), error,
                              dll::load_mode::rtld_now | dll::load_mode::rtld_local | never_unload);
  if (error) {
    const char* cause = ::dlerror();
    throw UsageError("cannot load " + file.library().string() + ": " +
                     (cause == nullptr ? error.message() : cause) +
                     "; `ldd -r` on that file shows what it lacks");
  }
  return library;
}

}  // namespace

void* load_symbol(const PluginFile& file, const char* symbol) {
  open_libtorch_for(file);
  const dll::shared_library library = open(file);
  if (!library.has(symbol)) {
    throw UsageError(file.library().string() + " has a manifest but does not export " + symbol +
                     "; see DSH_ENTRY");
  }
  return reinterpret_cast<void*>(&library.get<void()>(symbol));
}

const dsh_plugin& load_plugin(const PluginFile& file) {
  const auto entry = reinterpret_cast<const dsh_plugin* (*)()>(load_symbol(file, DSH_ENTRY_NAME));
  const dsh_plugin* table = entry();
  const bool is_complete = table != nullptr && DSH_HAS(dsh_plugin, table, create) &&
                           DSH_HAS(dsh_plugin, table, get_interface);
  if (!is_complete) {
    throw UsageError(file.library().string() +
                     " has an incomplete dsh_plugin; set size, create and get_interface");
  }
  return *table;
}

}  // namespace dshost::host
