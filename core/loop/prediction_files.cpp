#include "core/loop/prediction_files.hpp"

#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>
#include <unistd.h>

#include <array>
#include <charconv>
#include <cmath>
#include <dshost/sdk/csv.hpp>
#include <dshost/sdk/run_layout.hpp>
#include <nlohmann/json.hpp>

#include "core/resume/run_records.hpp"
#include "core/run/tensors.hpp"
#include "core/store/durable_file.hpp"

namespace dshost {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

constexpr const char* kPlaceColumn = "sample";
// Wider rows go into one cell, since no spreadsheet has room for them.
constexpr int64_t kMostColumnsOfAnOutput = 1024;

bool have_one_shape(const std::vector<at::Tensor>& rows) {
  return std::ranges::all_of(rows,
                             [&](const at::Tensor& row) { return row.is_same_size(rows[0]); });
}

// The rows are laid end to end, with their shapes beside them.
void add_ragged(const std::string& name, std::vector<at::Tensor> rows,
                std::vector<store::Piece>& pieces) {
  const int64_t dimensions = rows.front().dim();
  std::vector<int64_t> shapes;
  for (at::Tensor& row : rows) {
    if (row.dim() != dimensions) {
      throw std::runtime_error("the output '" + name + "' changes its number of dimensions");
    }
    shapes.insert(shapes.end(), row.sizes().begin(), row.sizes().end());
    row = row.reshape(-1);
  }
  const at::Tensor table = tensor_of(std::as_bytes(std::span(shapes))).view(at::kLong);
  pieces.push_back(piece_of(name, at::cat(rows)));
  pieces.push_back(piece_of(name + ".shapes", table.view({-1, dimensions})));
}

void write_safetensors(const PredictionTable& table, const fs::path& path) {
  std::vector<store::Piece> pieces;
  for (const auto& [name, rows] : table.tensors) {
    if (have_one_shape(rows)) {
      pieces.push_back(piece_of(name, at::stack(rows)));
    } else {
      add_ragged(name, rows, pieces);
    }
  }
  for (const auto& [name, texts] : table.texts) {
    std::vector<at::Tensor> rows;
    for (const std::string& text : texts) rows.push_back(tensor_of(text));
    add_ragged(name, std::move(rows), pieces);
  }
  store::replace_with_tensors(path, std::move(pieces));
}

// A model that writes bytes may stop in the middle of a character.
std::string quoted_for_json(const std::string& text) {
  return json(text).dump(-1, ' ', false, json::error_handler_t::replace);
}

// The shortest digits that read back as the same number of that type.
template <class Number>
std::vector<std::string> digits_of(const at::Tensor& row) {
  const at::Tensor values = row.to(c10::CppTypeToScalarType<Number>::value).contiguous();
  std::vector<std::string> words;
  for (const Number value : std::span(values.const_data_ptr<Number>(), values.numel())) {
    std::array<char, 32> digits{};
    words.emplace_back(digits.data(), std::to_chars(digits.begin(), digits.end(), value).ptr);
  }
  return words;
}

std::vector<std::string> elements_of(const at::Tensor& row) {
  if (row.scalar_type() == at::kDouble) return digits_of<double>(row);
  if (row.is_floating_point()) return digits_of<float>(row);
  std::vector<std::string> words = digits_of<int64_t>(row);
  if (row.scalar_type() == at::kBool) {
    for (std::string& word : words) word = word == "0" ? "false" : "true";
  }
  return words;
}

// As nested lists. JSON has only null for what is not finite.
std::string json_of(const at::Tensor& row) {
  std::vector<std::string> words = elements_of(row);
  for (std::string& word : words) {
    if (word.ends_with("nan") || word.ends_with("inf")) word = "null";
  }
  for (int64_t dimension = row.dim(); dimension-- > 0;) {
    const int64_t length = row.size(dimension);
    std::vector<std::string> lists(c10::multiply_integers(row.sizes().slice(0, dimension)));
    for (int64_t i = 0; i < std::ssize(lists); ++i) {
      lists[i] = "[" + c10::Join(",", std::span(words).subspan(i * length, length)) + "]";
    }
    words = std::move(lists);
  }
  return words.front();
}

// Lines are gathered into larger writes.
template <class MakeLine>
void write_lines(const fs::path& path, std::string first, size_t count, const MakeLine& make_line) {
  store::replace_through(path, [&](const fs::path& temporary) {
    store::OutputFile file(temporary);
    std::string lines = std::move(first);
    for (size_t i = 0; i < count; ++i) {
      lines += make_line(i) + "\n";
      if (lines.size() > 1U << 20U) file.write(std::exchange(lines, {}));
    }
    file.write(lines);
    file.finish();
  });
}

void write_json_lines(const PredictionTable& table, const fs::path& path) {
  write_lines(path, "", table.places.size(), [&](size_t i) {
    std::vector<std::string> members;
    members.reserve(table.tensors.size() + table.texts.size());
    for (const auto& [name, rows] : table.tensors) {
      members.push_back(quoted_for_json(name) + ":" + json_of(rows[i]));
    }
    for (const auto& [name, texts] : table.texts) {
      members.push_back(quoted_for_json(name) + ":" + quoted_for_json(texts[i]));
    }
    return "{" + c10::Join(",", members) + "}";
  });
}

void write_csv(const PredictionTable& table, const fs::path& path) {
  std::vector<std::string> headings;
  std::set<std::string> in_one_cell;
  for (const auto& [name, rows] : table.tensors) {
    const at::Tensor& row = rows.front();
    if (row.numel() > kMostColumnsOfAnOutput || !have_one_shape(rows)) in_one_cell.insert(name);
    if (row.dim() == 0 || in_one_cell.contains(name)) {
      headings.push_back(csv_cell(name));
      continue;
    }
    for (int64_t i = 0; i < row.numel(); ++i) headings.push_back(csv_cell(c10::str(name, ".", i)));
  }
  for (const auto& [name, texts] : table.texts) headings.push_back(csv_cell(name));

  write_lines(path, c10::Join(",", headings) + "\n", table.places.size(), [&](size_t i) {
    std::vector<std::string> cells;
    for (const auto& [name, rows] : table.tensors) {
      if (in_one_cell.contains(name)) {
        cells.push_back(csv_cell(json_of(rows[i])));
      } else {
        std::ranges::move(elements_of(rows[i]), std::back_inserter(cells));
      }
    }
    for (const auto& [name, texts] : table.texts) cells.push_back(csv_cell(texts[i]));
    return c10::Join(",", cells);
  });
}

// Its name sorts among the outputs', and gives way to one of them.
void add_places(PredictionTable& table) {
  if (table.texts.contains(kPlaceColumn)) return;
  table.tensors.try_emplace(
      kPlaceColumn, tensor_of(std::as_bytes(std::span(table.places))).view(at::kLong).unbind());
}

using Writer = void (*)(const PredictionTable&, const fs::path&);

Writer writer_for(const fs::path& path) {
  std::string suffix = path.extension();
  std::ranges::transform(suffix, suffix.begin(), [](unsigned char c) { return std::tolower(c); });
  if (suffix == ".safetensors") return write_safetensors;
  if (suffix == ".jsonl") return write_json_lines;
  if (suffix == ".csv") return write_csv;
  throw UsageError("--output " + path.string() + " must end in .safetensors, .jsonl or .csv, " +
                   "which chooses its format");
}

void set_aside(const fs::path& file, const fs::path& directory, const Host& host) {
  const fs::path folder = unused_path(directory / kSetAsideFolder, "output");
  fs::create_directory(folder);
  store::copy_contents(file, folder / file.filename());
  host.info("the earlier " + file.string() + " is kept in " + folder.string());
}

}  // namespace

void check_output_file(const fs::path& path, const Job& job) {
  writer_for(path);
  const std::string cannot = "cannot write --output " + path.string() + ": ";
  if (::access(path.parent_path().c_str(), W_OK) != 0) {
    throw UsageError(cannot + "its folder does not exist, or is not writable");
  }
  if (fs::is_directory(path)) throw UsageError(cannot + "it is a folder");
  if (!fs::exists(path)) return;
  if (path.filename() == kModelFile) throw UsageError(cannot + "it holds a model's weights");
  const fs::path folder = fs::canonical(path).parent_path();
  const bool is_declared =
      std::ranges::count(job.declared_files, path.filename().string(), &DeclaredFile::path) > 0;
  if ((is_declared && holds_a_run(folder)) || fs::exists(folder / kCheckpointManifestFile)) {
    throw UsageError(cannot + "it is one of a run's own files");
  }
  for (const auto& [name, value] : job.settings.items()) {
    std::error_code absent;
    if (name != "output" && value.is_string() &&
        fs::equivalent(value.get<std::string>(), path, absent)) {
      throw UsageError(c10::str(cannot, "it is the file of --", name));
    }
  }
}

void write_predictions(PredictionTable table, const std::optional<std::string>& output,
                       const fs::path& directory, const Host& host) {
  if (table.places.empty()) return;
  const auto write = [&](const PredictionTable& part, const fs::path& path) {
    writer_for(path)(part, path);
    host.info(c10::str(part.places.size(), " predictions in ", path.string()));
  };
  if (output) {
    if (fs::exists(*output)) set_aside(*output, directory, host);
    add_places(table);
    return write(table, *output);
  }
  const PredictionTable texts{.places = table.places, .texts = std::exchange(table.texts, {})};
  if (!table.tensors.empty()) write(table, directory / kPredictedTensorsFile);
  if (!texts.texts.empty()) write(texts, directory / kPredictedTextsFile);
}

}  // namespace dshost
