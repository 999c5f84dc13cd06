#include "host/ckpt/inspect.hpp"

#include <algorithm>
#include <dshost/sdk/safetensors.hpp>
#include <utility>

#include "core/store/checkpoint_manifest.hpp"
#include "host/base/text.hpp"

namespace dshost::host {
namespace {

using nlohmann::json;
using Rows = std::vector<std::pair<std::string, std::string>>;

void print_table(const std::string& title, const Rows& rows, std::ostream& out) {
  if (rows.empty()) return;
  size_t width = 0;
  for (const auto& [name, value] : rows) width = std::max(width, name.size());
  out << title << '\n';
  for (const auto& [name, value] : rows) {
    out << "  " << name << std::string(width - name.size() + 2, ' ') << value << '\n';
  }
}

Rows set_members(const json& object) {
  Rows rows;
  if (!object.is_object()) return rows;
  for (const auto& [name, value] : object.get_ref<const json::object_t&>()) {
    if (!value.is_null()) rows.emplace_back(name, value.dump());
  }
  return rows;
}

}  // namespace

void print_summary(const store::Checkpoint& checkpoint, std::ostream& out) {
  const store::CheckpointInfo& info = checkpoint.info();
  const json manifest = store::manifest_json({info});
  print_table(checkpoint.path().string(),
              {{"step", std::to_string(info.step)},
               {"epoch", std::to_string(info.epoch)},
               {"ranks", std::to_string(info.world_size)},
               {"run", info.run_id},
               {"reasons", join(manifest["reasons"].get<Names>(), ", ")},
               {"can resume", checkpoint.can_resume() ? "yes" : "no"}},
              out);
  print_table("metrics", set_members(info.metrics), out);
  print_table("settings", set_members(info.settings), out);

  Rows files;
  for (const store::FileReceipt& file : checkpoint.files()) {
    files.emplace_back(file.name, std::to_string(file.size) + " bytes");
  }
  print_table("files", files, out);

  Rows weights;
  int64_t elements = 0;
  const store::TensorSet model = checkpoint.section("model");
  for (const auto& [name, tensor] : model.tensors()) {
    weights.emplace_back(name, tensor.dtype + " " + safetensors::shape_text(tensor.shape));
    elements += safetensors::count_elements(tensor.shape);
  }
  print_table("weights (" + std::to_string(elements) + " elements)", weights, out);
}

void print_json(const store::Checkpoint& checkpoint, std::ostream& out) {
  json report = store::manifest_json({checkpoint.info(), checkpoint.files()});
  report["path"] = checkpoint.path().string();
  report["can_resume"] = checkpoint.can_resume();
  json& sections = report["tensors"] = json::object();
  for (const std::string& section : checkpoint.section_names()) {
    const store::TensorSet set = checkpoint.section(section);
    for (const auto& [name, tensor] : set.tensors()) {
      sections[section][name] = {{"dtype", tensor.dtype}, {"shape", tensor.shape}};
    }
  }
  out << report.dump(2, ' ', false, json::error_handler_t::replace) << '\n';
}

}  // namespace dshost::host
