#include "core/store/tensor_writer.hpp"

#include <dshost/sdk/safetensors.hpp>
#include <map>
#include <utility>

namespace dshost::store {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;
using safetensors::dtype_size;
using safetensors::FormatError;

int64_t size_in_bytes(const Piece& piece) { return piece.elements * dtype_size(piece.dtype); }

void describe(const Piece& piece, int64_t position, json& header) {
  const int64_t total = safetensors::count_elements(piece.shape);
  if (piece.offset < 0 || piece.elements < 0 || piece.elements > total - piece.offset) {
    throw FormatError("a piece of '" + piece.name + "' lies outside its shape");
  }
  const bool whole = piece.elements == total;
  const std::string name = whole ? piece.name : piece.name + "@" + std::to_string(piece.offset);
  if (header.contains(name)) throw FormatError("the name '" + name + "' is taken");

  header[name] = {{"dtype", piece.dtype},
                  {"shape", whole ? piece.shape : std::vector{piece.elements}},
                  {"data_offsets", {position, position + size_in_bytes(piece)}}};
  if (!whole) {
    header["__metadata__"][std::string(kWholeShapePrefix) + name] =
        safetensors::shape_text(piece.shape);
  }
}

std::string make_header(const std::vector<Piece>& pieces, const std::string& settings) {
  json header = {{"__metadata__", {{"format", "pt"}}}};
  if (!settings.empty()) header["__metadata__"][kModelSettingsKey] = settings;
  int64_t position = 0;
  for (const Piece& piece : pieces) {
    describe(piece, position, header);
    position += size_in_bytes(piece);
  }
  std::string text;
  try {
    text = header.dump();
  } catch (const json::type_error&) {
    throw FormatError("a tensor's name is not UTF-8");
  }
  // With wider types first, this aligns every tensor.
  text.resize((text.size() + 7) / 8 * 8, ' ');
  if (text.size() > safetensors::kMaxHeaderBytes) {
    throw FormatError("its header would be over the limit of 100 MB");
  }
  return text;
}

}  // namespace

std::string model_settings_text(const json& settings) {
  json kept = json::object();
  for (const auto& [name, value] : settings.items()) {
    const bool is_path = value.is_string() && value.get<std::string>().starts_with('/');
    if (name.starts_with("model.") && !is_path) kept[name] = value;
  }
  return kept.empty() ? "" : kept.dump();
}

void sort_for_writing(std::vector<Piece>& pieces) {
  std::multimap<int64_t, Piece, std::greater<>> by_width;  // equals keep their order
  for (Piece& piece : pieces) {
    const int64_t width = dtype_size(piece.dtype);
    by_width.emplace(width, std::move(piece));
  }
  pieces.clear();
  for (auto& [width, piece] : by_width) pieces.push_back(std::move(piece));
}

FileReceipt write_tensors(const fs::path& path, std::vector<Piece> pieces,
                          const std::string& settings) {
  try {
    sort_for_writing(pieces);
    const std::string header = make_header(pieces, settings);
    const uint64_t header_size = header.size();

    OutputFile file(path);
    file.write(std::as_bytes(std::span(&header_size, 1)));
    file.write(header);
    for (Piece& piece : pieces) {
      // Taking the function frees what it holds as soon as it is written.
      const auto fetch = std::exchange(piece.fetch, nullptr);
      const Bytes bytes = fetch();
      if (std::ssize(bytes.view) != size_in_bytes(piece)) {
        throw FormatError("'" + piece.name + "' has " + std::to_string(bytes.view.size()) +
                          " bytes where its type and shape need " +
                          std::to_string(size_in_bytes(piece)));
      }
      file.write(bytes.view);
    }
    return file.finish();
  } catch (const FormatError& error) {
    throw std::runtime_error("cannot write " + path.string() + ": " + error.what());
  }
}

void replace_with_tensors(const fs::path& path, std::vector<Piece> pieces,
                          const std::string& settings) {
  replace_through(path, [&](const fs::path& temporary) {
    write_tensors(temporary, std::move(pieces), settings);
  });
}

}  // namespace dshost::store
