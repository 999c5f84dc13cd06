// A file that grows is mirrored in pieces, so that a save sends only what is new.
#pragma once

#include <istream>

#include "catalog.hpp"

namespace dshost::ckpt {

uint64_t end_of(const Pieces& pieces);

// The offset of the first piece that `file` does not have in its place, from `offset` on.
std::optional<uint64_t> first_difference(std::istream& file, const Pieces& pieces,
                                         uint64_t offset = 0);

// The length of the file's beginning that has no piece missing.
uint64_t unbroken_length(const Pieces& pieces);

// Once many pieces have gathered at the end, the offset from which to send them again as one. No
// byte is sent more than twice for this.
std::optional<uint64_t> offset_to_join_from(const Pieces& pieces);

// Copies a stretch of `file` to `path` in `outbox`. Nothing if the file has shrunk.
std::optional<Piece> cut_piece(std::istream& file, uint64_t offset, uint64_t size,
                               const std::filesystem::path& outbox, const std::string& path);

// Makes `target` of the pieces in `inbox`, which it uses up. Returns false if it left out any that
// were damaged.
bool join_pieces(const std::filesystem::path& inbox, const Pieces& pieces,
                 const std::filesystem::path& target);

// A run's folder in the mirror, and where files pass through on their way from it.
struct Source {
  Destination& destination;
  std::string folder;
  std::filesystem::path scratch;
};

// Fills in the checksums that a catalog of format 1 lacks, but for that of the final weights.
void learn_checksums(const Source& source, Catalog& catalog);

// Whether `file`, which has a row of JSON a line, first differs from `piece` in a row before
// `step`. A resume cuts off only later ones, so then the file has lost rows.
bool has_lost_rows(const Source& source, std::istream& file, const Pieces::value_type& piece,
                   int64_t step);

}  // namespace dshost::ckpt
