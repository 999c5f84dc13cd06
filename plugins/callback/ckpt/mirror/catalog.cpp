#include "catalog.hpp"

#include <algorithm>
#include <charconv>
#include <dshost/sdk/safetensors.hpp>
#include <nlohmann/json.hpp>
#include <ranges>

#include "checksum.hpp"
#include "local_run.hpp"

namespace dshost::ckpt {

// Found by argument-dependent lookup, so they cannot be in the unnamed namespace.
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Identity, run_id, directory, host, settings, writer,
                                                rewinds)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(CheckpointCopy, folder, checksum, resumable, files,
                                                is_spared)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Piece, path, size, checksum, is_joined)

namespace {

namespace fs = std::filesystem;
using nlohmann::json;

constexpr int kDeepest = 8;
constexpr uint64_t kLargestCatalog = uint64_t{64} << 20;
constexpr std::string_view kStem = "catalog";

bool stays_inside(const fs::path& path) {
  return !path.empty() && path.is_relative() && std::ranges::count(path, fs::path("..")) == 0;
}

bool stays_inside(const Catalog& catalog) {
  const auto inside = [](const auto& entry) { return stays_inside(entry.first); };
  return std::ranges::all_of(catalog.paths(), inside) && std::ranges::all_of(catalog.files, inside);
}

bool holds(const Files& listing, const std::string& path, uint64_t size) {
  const auto found = listing.find(path);
  return found != listing.end() && found->second == size;
}

// An amendment that cannot be read costs only what it added.
std::optional<Catalog> assemble(std::map<int64_t, Catalog> by_serial) {
  std::optional<Catalog> held;
  int64_t base = 0;
  for (auto& [serial, catalog] : by_serial) {
    if (!catalog.base) {
      base = serial;
      held = std::move(catalog);
    } else if (held && catalog.base == base) {
      held->amend(catalog);
    }
  }
  return held;
}

}  // namespace

std::string numbered(const std::string& stem, int64_t number) {
  const std::string digits = std::to_string(number);
  return stem + "-" + std::string(8 - std::min<size_t>(8, digits.size()), '0') + digits;
}

std::string Identity::folder() const {
  constexpr size_t kLongestLabel = 40;
  std::string label = fs::path(directory).filename().string().substr(0, kLongestLabel);
  const auto is_odd = [](unsigned char c) { return c > 127 || (std::isalnum(c) == 0 && c != '-'); };
  std::ranges::replace_if(label, is_odd, '_');
  return label + "-" + checksum_of(run_id + "\n" + directory);
}

std::optional<int64_t> Identity::rewind_unknown_to(const Identity& other) const {
  const auto unknown = std::ranges::mismatch(rewinds, other.rewinds).in1;
  if (unknown == rewinds.end()) return std::nullopt;
  return *std::min_element(unknown, rewinds.end());
}

bool Identity::supersedes(const Identity& other) const {
  return rewind_unknown_to(other) && !other.rewind_unknown_to(*this);
}

int64_t newest_resumable(const Checkpoints& checkpoints) {
  for (const auto& [step, checkpoint] : std::views::reverse(checkpoints)) {
    if (checkpoint.resumable) return step;
  }
  return -1;
}

Files CheckpointCopy::paths() const {
  Files all;
  for (const auto& [name, size] : files) all[folder + "/" + name] = size;
  return all;
}

std::string Catalog::file_name() const { return numbered(std::string(kStem), serial) + ".json"; }

std::string Catalog::text() const {
  json object{{"format", kFormat},
              {"serial", serial},
              {"checkpoints", checkpoints},
              {"best", best ? json(*best) : json()},
              {"files", files}};
  object.update(base ? json{{"base", *base},
                            {"dropped_steps", dropped_steps},
                            {"dropped_files", dropped_files}}
                     : json{{"run", run}, {"set_aside", set_aside}});
  return object.dump(-1, ' ', false, json::error_handler_t::replace);
}

Files Catalog::paths() const {
  Files all = sources;
  all.insert(set_aside.begin(), set_aside.end());
  for (const auto& [step, checkpoint] : checkpoints) all.merge(checkpoint.paths());
  for (const auto& [name, pieces] : files) {
    for (const auto& [offset, piece] : pieces) all[piece.path] = piece.size;
  }
  return all;
}

Files Catalog::amend(const Catalog& changes) {
  Files freed;
  const auto drop = [&](int64_t step) {
    if (auto held = checkpoints.extract(step)) freed.merge(held.mapped().paths());
  };
  const auto cut = [&](Pieces& pieces, uint64_t offset) {
    for (auto at = pieces.lower_bound(offset); at != pieces.end(); at = pieces.erase(at)) {
      freed[at->second.path] = at->second.size;
    }
  };
  std::ranges::for_each(changes.dropped_steps, drop);
  for (const auto& [step, checkpoint] : changes.checkpoints) {
    drop(step);
    checkpoints[step] = checkpoint;
  }
  for (const std::string& name : changes.dropped_files) {
    if (auto held = files.extract(name)) cut(held.mapped(), 0);
  }
  for (const auto& [name, pieces] : changes.files) {
    if (pieces.empty()) continue;
    cut(files[name], pieces.begin()->first);
    files[name].insert(pieces.begin(), pieces.end());
  }
  serial = changes.serial;
  best = changes.best && checkpoints.contains(*changes.best) ? changes.best : std::nullopt;
  sources.insert(changes.sources.begin(), changes.sources.end());
  return freed;
}

std::vector<std::string> Catalog::forget_missing(const Files& listing) {
  std::vector<std::string> losses;
  std::erase_if(checkpoints, [&](const auto& entry) {
    const auto is_there = [&](const auto& file) { return holds(listing, file.first, file.second); };
    if (std::ranges::all_of(entry.second.paths(), is_there)) return false;
    losses.push_back("skipping " + entry.second.folder + " in the mirror: it has lost files");
    return true;
  });
  for (auto& [name, pieces] : files) {
    const auto is_gone = [&](const auto& entry) {
      return !holds(listing, entry.second.path, entry.second.size);
    };
    if (std::erase_if(pieces, is_gone) == 0) continue;
    losses.push_back("the mirror has lost " + std::string(pieces.empty() ? "" : "part of ") +
                     "the run's " + name);
  }
  std::erase_if(files, [](const auto& file) { return file.second.empty(); });
  if (best && !checkpoints.contains(*best)) best.reset();
  return losses;
}

std::optional<int64_t> serial_of(const std::string& path) {
  const std::string name = path.substr(path.rfind('/') + 1);
  if (name.size() <= kStem.size()) return std::nullopt;
  Catalog catalog;
  std::from_chars(name.data() + kStem.size() + 1, name.data() + name.size(), catalog.serial);
  return catalog.file_name() == name ? std::optional(catalog.serial) : std::nullopt;
}

int64_t highest_serial(const Files& listing) {
  int64_t highest = 0;
  for (const auto& [path, size] : listing) highest = std::max(highest, serial_of(path).value_or(0));
  return highest;
}

std::optional<Catalog> parse_catalog(const std::string& text) {
  try {
    const json object = safetensors::parse_json(text, kDeepest);
    Catalog catalog{.format = object.at("format")};
    if (catalog.format > Catalog::kFormat) {
      throw std::runtime_error("a newer dshost wrote to this mirror; use that one");
    }
    object.at("serial").get_to(catalog.serial);
    object.at("checkpoints").get_to(catalog.checkpoints);
    if (!object.at("best").is_null()) catalog.best = object.at("best").get<int64_t>();
    for (const auto& [name, file] : object.at("files").items()) {
      catalog.files[name] =
          catalog.format == 1 ? Pieces{{0, file.get<Piece>()}} : file.get<Pieces>();
    }
    if (object.contains("base")) {
      catalog.base = object.at("base").get<int64_t>();
      object.at("dropped_steps").get_to(catalog.dropped_steps);
      object.at("dropped_files").get_to(catalog.dropped_files);
    } else {
      object.at("run").get_to(catalog.run);
      catalog.set_aside = object.value("set_aside", Files{});
    }
    catalog.sources = {{catalog.file_name(), text.size()}};
    return stays_inside(catalog) ? std::optional(catalog) : std::nullopt;
  } catch (const safetensors::FormatError&) {
    return std::nullopt;
  } catch (const json::exception&) {
    return std::nullopt;
  }
}

std::map<std::string, std::optional<Catalog>> fetch_catalogs(Destination& destination,
                                                             const std::string& folder,
                                                             const Files& listing,
                                                             const fs::path& scratch) {
  Files wanted = listing;
  std::erase_if(wanted, [](const auto& file) {
    return !serial_of(file.first) || file.second > kLargestCatalog;
  });
  const fs::path local = scratch / "catalogs";
  fs::remove_all(local);
  destination.download(folder, local, wanted);

  std::map<std::string, std::map<int64_t, Catalog>> by_folder;
  for (const auto& [path, size] : wanted) {
    // rclone passes over a file that has gone, but then a newer one has come.
    if (!fs::exists(local / path)) throw std::runtime_error("it changed while it was being read");
    auto& by_serial = by_folder[fs::path(path).parent_path()];
    auto catalog = parse_catalog(read_text(local / path));
    if (catalog && catalog->serial == serial_of(path))
      by_serial[*serial_of(path)] = std::move(*catalog);
  }
  std::map<std::string, std::optional<Catalog>> held;
  for (auto& [name, by_serial] : by_folder) held[name] = assemble(std::move(by_serial));
  return held;
}

}  // namespace dshost::ckpt
