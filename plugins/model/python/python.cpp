// Runs a Python model as it is. This part only starts the interpreter. The rest is the bridge,
// which is compiled for one version of Python, and the package dshost.trainer.
#include <dshost/environment.h>
#include <dshost/manifest.h>
#include <dshost/run.h>

#include <cstring>
#include <dshost/sdk/host.hpp>

#include "interpreter.hpp"

namespace python {
namespace {

// The launcher asks, and the ranks that it forks have the answer.
const Interpreter& interpreter_of(const dshost::Host& host) {
  static const Interpreter found = find_interpreter(host.option<std::string>("python"));
  return found;
}

// An instance is the bridge's, except for the launcher's, which is just the host's table.
const dsh_plugin* bridge = nullptr;

dsh_error* create(const dsh_host* table, void** self) {
  const dshost::Host host(table);
  return host.guard([&] {
    if (host.find_service<dsh_run>(DSH_RUN) == nullptr) {
      *self = const_cast<dsh_host*>(table);
      return;
    }
    if (!is_running()) start(interpreter_of(host));
    if (bridge == nullptr) bridge = &import_bridge();
    host.check(bridge->create(table, self));
  });
}

dsh_error* find_libraries(void* self, dsh_libraries* libraries) {
  const dshost::Host host(static_cast<const dsh_host*>(self));
  return host.guard([&] {
    const Interpreter& interpreter = interpreter_of(host);
    libraries->libtorch = interpreter.torch.c_str();
    static std::vector<const char*> own;
    own.clear();
    for (const std::string& path : interpreter.own_libraries) own.push_back(path.c_str());
    libraries->own_count = own.size();
    libraries->own = own.data();
  });
}

const void* get_interface(void* self, const char* id) {
  static constexpr dsh_environment kEnvironment{DSH_ENVIRONMENT_SIZE, find_libraries};
  if (bridge != nullptr) return bridge->get_interface(self, id);
  return std::strcmp(id, DSH_ENVIRONMENT) == 0 ? &kEnvironment : nullptr;
}

void destroy(void* self) {
  if (bridge != nullptr) bridge->destroy(self);
}

constexpr dsh_plugin kPlugin{DSH_PLUGIN_SIZE, create, destroy, get_interface};

}  // namespace
}  // namespace python

DSH_ENTRY { return &python::kPlugin; }

DSH_MANIFEST({
  "name": "python", "kind": "model", "opens": ".py",
  "routine": true, "environment": true, "arguments": true,
  "help": "Runs a Python model, given as FILE.py:NAME; --model.KEY VALUE is passed to NAME",
  "options": [
    {"name": "python", "type": "string", "default": "python3", "alters-result": false,
     "per-node": true, "help": "The Python interpreter to use, by its path or its name on PATH"}
  ]
});
