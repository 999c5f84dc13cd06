#include "host/ckpt/ckpt_command.hpp"

#include <algorithm>
#include <dshost/sdk/host.hpp>
#include <dshost/sdk/safetensors.hpp>

#include "core/store/layout.hpp"
#include "core/store/tensor_writer.hpp"
#include "host/ckpt/diff.hpp"
#include "host/ckpt/inspect.hpp"
#include "host/plan/trained_settings.hpp"

namespace dshost::host {
namespace {

namespace fs = std::filesystem;

constexpr const char* kUsage =
    "usage: dshost ckpt inspect PATH [--json]        what a checkpoint holds\n"
    "       dshost ckpt verify PATH                  check every byte; status 1 if damaged\n"
    "       dshost ckpt diff A B                     what differs; status 1 if anything does\n"
    "       dshost ckpt export PATH OUT.safetensors  the whole weights in one file\n"
    "PATH is a checkpoint, a link to one, or a run directory.";

std::vector<fs::path> require_checkpoints(const fs::path& path) {
  std::vector<fs::path> found = store::find_checkpoints(path);
  if (found.empty()) {
    throw UsageError(path.string() +
                     (fs::exists(path) ? " holds no checkpoint" : " does not exist") +
                     ": name a checkpoint's folder, a link to one, or a run directory");
  }
  return found;
}

store::Checkpoint open_newest(const fs::path& path) {
  return store::read_beside_live_run(
      path, [&] { return store::Checkpoint(require_checkpoints(path).back()); });
}

int inspect(const fs::path& path, bool as_json, std::ostream& out) {
  (as_json ? print_json : print_summary)(open_newest(path), out);
  return 0;
}

int verify(const fs::path& path, std::ostream& out) {
  int status = 0;
  bool found_any = false;
  for (const fs::path& folder : require_checkpoints(path)) {
    try {
      store::Checkpoint(folder).verify();
      out << "ok      " << folder.string() << '\n' << std::flush;
    } catch (const std::runtime_error& error) {
      if (!fs::exists(folder)) continue;  // a live run's retention has deleted it
      out << "FAILED  " << error.what() << '\n' << std::flush;
      status = 1;
    }
    found_any = true;
  }
  return found_any ? status : verify(path, out);
}

int diff(const fs::path& first_path, const fs::path& second_path, std::ostream& out) {
  const store::Checkpoint first = open_newest(first_path);
  const store::Checkpoint second = open_newest(second_path);
  first.verify();
  second.verify();
  const std::vector<Difference> differences = find_differences(first, second);
  if (differences.empty()) {
    out << "no differences\n";
    return 0;
  }
  for (const Difference& difference : differences) out << difference.text() << '\n';
  if (std::ranges::none_of(differences, &Difference::is_weight)) out << "the weights are equal\n";
  return 1;
}

store::Piece whole_piece(const store::TensorSet& set, const std::string& name) {
  const store::TensorInfo& info = set.tensors().at(name);
  const int64_t elements = safetensors::count_elements(info.shape);
  const auto size = static_cast<size_t>(elements * safetensors::dtype_size(info.dtype));
  return {name, info.dtype, info.shape, 0, elements, [set, name, size] {
            const auto buffer = std::make_shared<std::vector<std::byte>>(size);
            set.read(name, 0, *buffer);
            return store::Bytes{*buffer, buffer};
          }};
}

int export_weights(const fs::path& path, const fs::path& target, std::ostream& out) {
  const fs::path folder = fs::absolute(target).parent_path();
  if (!fs::is_directory(folder)) {
    throw UsageError("cannot write " + target.string() + ": its folder does not exist");
  }
  if (fs::exists(target) && store::find_checkpoints(folder) == std::vector{folder}) {
    throw UsageError(target.string() + " is part of a checkpoint: export to another place");
  }
  const store::TensorSet weights = store::open_weights(path);
  write_weights(weights, settings_at(path), target);
  out << "wrote " << weights.tensors().size() << " tensors to " << target.string() << '\n';
  return 0;
}

}  // namespace

void write_weights(const store::TensorSet& weights, const nlohmann::json& settings,
                   const fs::path& target) {
  std::vector<store::Piece> pieces;
  for (const auto& [name, info] : weights.tensors()) pieces.push_back(whole_piece(weights, name));
  store::replace_with_tensors(target, std::move(pieces), store::model_settings_text(settings));
}

int run_ckpt_command(const std::vector<std::string>& arguments, std::ostream& out) {
  std::vector<std::string> words = arguments;
  if (std::erase(words, "--help") + std::erase(words, "-h") > 0) {
    out << kUsage << '\n';
    return 0;
  }
  const auto refuse = [](const std::string& fault) { return UsageError(fault + "\n" + kUsage); };
  if (words.empty()) throw refuse("ckpt needs a command");
  const std::string command = words.front();
  const bool as_json = command == "inspect" && std::erase(words, "--json") > 0;
  for (const std::string& word : words) {
    if (word.starts_with("--")) throw refuse("unknown option " + word);
  }

  if (command == "inspect" || command == "verify") {
    if (words.size() != 2) throw refuse("ckpt " + command + " takes one path");
    return command == "inspect" ? inspect(words[1], as_json, out) : verify(words[1], out);
  }
  if (command == "diff" || command == "export") {
    if (words.size() != 3) throw refuse("ckpt " + command + " takes two paths");
    return (command == "diff" ? diff : export_weights)(words[1], words[2], out);
  }
  throw refuse("unknown command 'ckpt " + command + "'");
}

}  // namespace dshost::host
