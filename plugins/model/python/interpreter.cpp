#include "interpreter.hpp"

#include <dlfcn.h>
#include <torch/headeronly/version.h>

#include <dshost/sdk/host.hpp>
#include <dshost/sdk/subprocess.hpp>
#include <filesystem>
#include <nlohmann/json.hpp>

namespace python {
namespace {

// sysconfig calls some libraries static that are there, and names others that are not.
constexpr const char* kQuestions = R"python(
import importlib.util, json, os, re, sys, sysconfig
get = sysconfig.get_config_var
def first(folders, names):
    paths = (os.path.join(folder, name) for folder in folders for name in names)
    return next(filter(os.path.exists, paths), "")
own, lib = os.path.join(sys.base_prefix, "lib"), get("LIBDIR") or ""
name = "libpython%s.so" % get("LDVERSION")
spec = importlib.util.find_spec("torch")
torch = os.path.dirname(spec.origin) if spec and spec.origin else ""
with open(os.path.join(torch, "version.py") if torch else os.devnull) as file:
    release = re.search(r"__version__.*?(\d+\.\d+\.\d+)", file.read())
shared = ["libstdc++.so.6", "libgcc_s.so.1", "libcrypto.so.3", "libssl.so.3", "libz.so.1"]
shared += ["libcurl.so.4"]  # Red Hat's does not load with conda's OpenSSL.
shared = [first([own], [each]) for each in shared if sys.base_prefix != "/usr"]
print(json.dumps({
    "executable": sys.executable, "version": "%d.%d" % sys.version_info[:2],
    "is_recent": sys.version_info >= (3, 10),
    "library": first([own, lib, os.path.join(lib, get("MULTIARCH") or "")], [name + ".1.0", name]),
    "torch": torch, "release": release.group(1) if release else "",
    "own": list(filter(None, shared))}))
)python";

// Only calls of CPython's stable ABI, so that one build of this plugin serves every version.
template <class Result, class... Arguments>
Result call(const char* name, Arguments... arguments) {
  void* function = ::dlsym(RTLD_DEFAULT, name);
  if (function == nullptr) throw std::runtime_error(std::string("this Python lacks ") + name);
  return reinterpret_cast<Result (*)(Arguments...)>(function)(arguments...);
}

nlohmann::json ask(const std::string& command) {
  const std::string advice = "; name an interpreter with --model.python";
  try {
    dshost::Subprocess python({command, "-c", kQuestions});
    if (python.wait([] { return false; }) != 0) throw std::runtime_error(python.errors());
    const std::string output = python.output();
    return nlohmann::json::parse(output.substr(output.rfind('\n') + 1));
  } catch (const std::system_error& error) {
    throw dshost::UsageError(error.what() + advice);
  } catch (const std::exception& error) {
    throw dshost::UsageError(command + " does not answer as Python does: " + error.what() + advice);
  }
}

// Beside this plugin, unless the package was installed by pip and the plugin lies within it.
std::filesystem::path folder_of_package() {
  Dl_info self{};
  ::dladdr(reinterpret_cast<void*>(&folder_of_package), &self);
  return std::filesystem::path(self.dli_fname).parent_path() / "python";
}

}  // namespace

Interpreter find_interpreter(const std::string& command) {
  const nlohmann::json answers = ask(command);
  const Interpreter found{answers.at("executable"), answers.at("library"), answers.at("torch"),
                          answers.at("own")};
  const std::string version = answers.at("version");
  const std::string release = answers.at("release");
  const std::string install = "run `" + found.executable +
                              " -m pip install torch==" TORCH_VERSION
                              "`, or name another interpreter with --model.python";
  if (answers.at("is_recent") != true) {
    throw dshost::UsageError(found.executable + " is Python " + version +
                             ", and dshost needs 3.10 or later");
  }
  if (found.torch.empty()) throw dshost::UsageError(found.executable + " has no torch; " + install);
  if (release != TORCH_VERSION) {
    throw dshost::UsageError(found.executable + " has torch " + release +
                             ", but this dshost was built for torch " TORCH_VERSION "; " + install);
  }
  if (found.library.empty()) {
    throw dshost::UsageError(
        found.executable + " has no shared library to embed. Install libpython" + version +
        " (Debian) or libpython (conda), or use `from dshost import Trainer`, which needs none");
  }
  return found;
}

bool is_running() {
  return ::dlsym(RTLD_DEFAULT, "Py_IsInitialized") != nullptr && call<int>("Py_IsInitialized") != 0;
}

void start(const Interpreter& interpreter) {
  // Extension modules do not link libpython, and expect to find its symbols in the process.
  if (::dlopen(interpreter.library.c_str(), RTLD_NOW | RTLD_GLOBAL) == nullptr) {
    throw dshost::UsageError(::dlerror());
  }
  // From its name, Python finds its virtual environment and sys.executable.
  const char* executable = interpreter.executable.c_str();
  call<void>("Py_SetProgramName",
             call<wchar_t*>("Py_DecodeLocale", executable, static_cast<size_t*>(nullptr)));
  call<void>("Py_InitializeEx", /*install signal handlers=*/0);
  if (const auto folder = folder_of_package(); exists(folder / "dshost")) {
    call<int>("PyList_Insert", call<void*>("PySys_GetObject", "path"), ssize_t{0},
              call<void*>("PyUnicode_DecodeFSDefault", folder.c_str()));
  }
  call<void*>("PyEval_SaveThread");
}

const dsh_plugin& import_bridge() {
  const int lock = call<int>("PyGILState_Ensure");
  void* table = nullptr;
  if (void* module = call<void*>("PyImport_ImportModule", "dshost.runtime")) {
    void* function = call<void*>("PyObject_GetAttrString", module, "plugin_table");
    const std::string prefix = folder_of_package().parent_path().parent_path().parent_path();
    void* arguments = call<void*>("PyTuple_New", ssize_t{1});
    call<int>("PyTuple_SetItem", arguments, ssize_t{0},
              call<void*>("PyUnicode_DecodeFSDefault", prefix.c_str()));
    if (void* address = call<void*>("PyObject_CallObject", function, arguments)) {
      table = call<void*>("PyLong_AsVoidPtr", address);
    }
  }
  if (table == nullptr) call<void>("PyErr_Print");
  call<void>("PyGILState_Release", lock);
  if (table == nullptr) throw dshost::UsageError("Python could not load dshost, as it says above");
  return *static_cast<const dsh_plugin*>(table);
}

}  // namespace python
