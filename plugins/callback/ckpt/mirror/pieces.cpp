#include "pieces.hpp"

#include <algorithm>
#include <fstream>
#include <nlohmann/json.hpp>
#include <ranges>
#include <sstream>

#include "checksum.hpp"
#include "local_run.hpp"

namespace dshost::ckpt {
namespace {

namespace fs = std::filesystem;

constexpr int kLoosePieces = 16;

void close(std::ofstream& file, const fs::path& path) {
  file.close();
  if (!file)
    throw std::system_error(errno, std::generic_category(), "cannot write " + path.string());
}

std::string fetch_text(const Source& source, const Piece& piece) {
  const fs::path inbox = source.scratch / "piece";
  fs::remove_all(inbox);
  source.destination.download(source.folder, inbox, {{piece.path, piece.size}});
  std::string text = read_text(inbox / piece.path);
  if (text.size() != piece.size) throw std::runtime_error(piece.path + " did not arrive whole");
  return text;
}

}  // namespace

uint64_t end_of(const Pieces& pieces) {
  return pieces.empty() ? 0 : pieces.rbegin()->first + pieces.rbegin()->second.size;
}

std::optional<uint64_t> first_difference(std::istream& file, const Pieces& pieces,
                                         uint64_t offset) {
  for (auto at = pieces.lower_bound(offset); at != pieces.end(); ++at) {
    if (checksum_of(file, at->first, at->second.size) != at->second.checksum) return at->first;
  }
  return std::nullopt;
}

uint64_t unbroken_length(const Pieces& pieces) {
  uint64_t length = 0;
  for (const auto& [offset, piece] : pieces) {
    if (offset != length) break;
    length += piece.size;
  }
  return length;
}

std::optional<uint64_t> offset_to_join_from(const Pieces& pieces) {
  int loose = 0;
  for (const auto& [offset, piece] : std::views::reverse(pieces)) {
    if (piece.is_joined) break;
    if (++loose == kLoosePieces) return offset;
  }
  return std::nullopt;
}

std::optional<Piece> cut_piece(std::istream& file, uint64_t offset, uint64_t size,
                               const fs::path& outbox, const std::string& path) {
  fs::create_directories((outbox / path).parent_path());
  std::ofstream copy(outbox / path, std::ios::binary);
  const Piece piece{path, size, checksum_of(file, offset, size, &copy)};
  close(copy, outbox / path);
  return piece.checksum.empty() ? std::nullopt : std::optional(piece);
}

bool join_pieces(const fs::path& inbox, const Pieces& pieces, const fs::path& target) {
  fs::create_directories(target.parent_path());
  bool is_whole = true;
  for (const auto& [offset, piece] : pieces) {
    std::ifstream file(inbox / piece.path, std::ios::binary);
    if (!piece.checksum.empty() && checksum_of(file, 0, piece.size) != piece.checksum) {
      is_whole = false;
    } else if (!fs::exists(target)) {
      fs::rename(inbox / piece.path, target);
    } else {
      std::ofstream joined(target, std::ios::binary | std::ios::app);
      checksum_of(file, 0, piece.size, &joined);
      close(joined, target);
    }
  }
  return is_whole;
}

void learn_checksums(const Source& source, Catalog& catalog) {
  for (auto& [name, pieces] : catalog.files) {
    for (auto& [offset, piece] : pieces) {
      if (!piece.checksum.empty() || name == kModelFile) continue;
      piece.checksum = checksum_of(fetch_text(source, piece));
    }
  }
}

bool has_lost_rows(const Source& source, std::istream& file, const Pieces::value_type& piece,
                   int64_t step) {
  std::istringstream mirrored(fetch_text(source, piece.second));
  file.clear();
  file.seekg(static_cast<std::streamoff>(piece.first));
  for (std::string theirs, ours; std::getline(mirrored, theirs);) {
    if (std::getline(file, ours) && ours == theirs) continue;
    const auto row = nlohmann::json::parse(theirs, nullptr, /*allow_exceptions=*/false);
    if (row.contains("step")) return row["step"] < step;
  }
  return false;
}

}  // namespace dshost::ckpt
