#include "host/load/libtorch.hpp"

#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>

#include "host/base/error.hpp"
#include "host/registry/elf_needed.hpp"

namespace dshost::host {
namespace {

namespace fs = std::filesystem;

constexpr const char* kCpuHalf = "libtorch_cpu.so";
constexpr std::array<std::string_view, 5> kParts{kCpuHalf, "libc10.so", "libtorch_cuda.so",
                                                 "libc10_cuda.so", "libtorch.so"};

struct Location {
  fs::path folder;  // empty leaves the search to the loader
  std::string description;
  bool is_pips = false;
};

// A link that leads nowhere is still the site's choice: another LibTorch must not stand in for it.
Location choose_location(const Installation& installation) {
  if (const fs::path& loaded = installation.loaded_libtorch; !loaded.empty()) {
    return {loaded, loaded.string() + ", which this program has loaded"};
  }
  const fs::path& link = installation.site_libtorch;
  const fs::path& packaged = installation.packaged_libtorch;
  const char* variable = std::getenv("DSHOST_TORCH_DIR");
  for (const fs::path& chosen :
       {installation.chosen_libtorch, fs::path(variable != nullptr ? variable : "")}) {
    if (!chosen.empty()) return {chosen / "lib", chosen.string(), /*is_pips=*/true};
  }
  std::error_code absent;
  if (fs::exists(fs::symlink_status(link, absent))) {
    const fs::path target = fs::read_symlink(link, absent);
    return {link / "lib", link.string() + (absent ? "" : " (a link to " + target.string() + ")")};
  }
  if (fs::exists(packaged / "lib", absent)) return {packaged / "lib", packaged.string()};
  return {{}, "the system's libraries"};
}

std::string release_of(void* cpu_half) {
  const auto get = reinterpret_cast<uint64_t (*)()>(::dlsym(cpu_half, "aoti_torch_abi_version"));
  if (get == nullptr) return "of an unknown release";
  const auto part = [version = get()](int at) { return std::to_string((version >> at) & 0xff); };
  return join({part(56), part(48), part(40)}, ".");
}

std::string how_to_link(const Installation& installation, const std::string& release) {
  return "make " + installation.site_libtorch.string() +
         " a link to the site-packages/torch folder of `pip install torch" +
         (release.empty() ? "" : "==" + release) + "`";
}

// Nothing is ever closed, so the handle has no owner. A run calls few of the functions that
// LibTorch imports, so binding them all at once would only delay its start.
void* open(const Location& location, const std::string& name) {
  return ::dlopen((location.folder / name).c_str(), RTLD_LAZY | RTLD_LOCAL);
}

}  // namespace

void open_libtorch_for(const PluginFile& file) {
  const std::string stamp = file.manifest.libtorch();
  std::vector<std::string> parts = needed_libraries(file.library());
  std::erase_if(parts,
                [](const std::string& name) { return std::ranges::count(kParts, name) == 0; });
  if (parts.empty()) return;

  const Installation& installation = Installation::of_this_program();
  const Location location = choose_location(installation);
  const std::string fix =
      location.is_pips ? "run `pip install torch" + (stamp.empty() ? "" : "==" + stamp) + "` there"
                       : how_to_link(installation, stamp);
  void* cpu_half = open(location, kCpuHalf);
  if (cpu_half == nullptr) {
    const std::string cause = ::dlerror();
    throw UsageError("cannot load LibTorch from " + location.description + ": " + cause + "; " +
                     (location.folder.empty() ? "install dshost-libtorch, or " : "") + fix);
  }
  // Its name has no version in it, and the wrong release would fail with some missing symbol.
  if (const std::string release = release_of(cpu_half); !stamp.empty() && release != stamp) {
    throw UsageError(file.library().string() + " was built with LibTorch " + stamp +
                     ", but the LibTorch in " + location.description + " is " + release + "; " +
                     fix);
  }
  for (const std::string& part : parts) {
    if (open(location, part) != nullptr) continue;
    const std::string cause = ::dlerror();
    throw UsageError(quote(file.manifest.name) +
                     " needs more of LibTorch than can be loaded from " + location.description +
                     ": " + cause + "; " + fix +
                     (file.manifest.uses_gpus() ? ", or pass --accelerator cpu" : ""));
  }
}

void remove_openmp_file_of(pid_t process) {
  const std::string name =
      "/__KMP_REGISTERED_LIB_" + std::to_string(process) + "_" + std::to_string(::getuid());
  ::shm_unlink(name.c_str());
}

}  // namespace dshost::host
