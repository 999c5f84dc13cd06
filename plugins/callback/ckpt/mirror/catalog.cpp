#include "catalog.hpp"

#include <xxhash.h>

#include <algorithm>
#include <charconv>
#include <dshost/sdk/safetensors.hpp>
#include <iomanip>
#include <nlohmann/json.hpp>
#include <sstream>

#include "local_run.hpp"

namespace dshost::ckpt {

// Found by argument-dependent lookup, so they cannot be in the unnamed namespace.
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Identity, run_id, directory, host, settings, writer)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(CheckpointCopy, folder, checksum, resumable, files)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(FileCopy, path, size)

namespace {

namespace fs = std::filesystem;
using nlohmann::json;

constexpr int kFormat = 1;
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
  const std::string both = run_id + "\n" + directory;
  std::ostringstream name;
  name.imbue(std::locale::classic());
  name << label << '-' << std::hex << std::setw(16) << std::setfill('0')
       << XXH3_64bits(both.data(), both.size());
  return name.str();
}

Files CheckpointCopy::paths() const {
  Files all;
  for (const auto& [name, size] : files) all[folder + "/" + name] = size;
  return all;
}

std::string Catalog::file_name() const { return numbered(std::string(kStem), serial) + ".json"; }

std::string Catalog::text() const {
  const json object{{"format", kFormat},
                    {"serial", serial},
                    {"run", run},
                    {"written_ms", written_ms},
                    {"checkpoints", checkpoints},
                    {"best", best ? json(*best) : json()},
                    {"files", files}};
  return object.dump(1, ' ', false, json::error_handler_t::replace);
}

Files Catalog::paths() const {
  Files all{{file_name(), 0}};
  for (const auto& [step, checkpoint] : checkpoints) all.merge(checkpoint.paths());
  for (const auto& [name, file] : files) all[file.path] = file.size;
  return all;
}

bool Catalog::has_overtaken(const Identity& here, int64_t step) const {
  return run.writer != here.writer && run.writer != here.predecessor && !checkpoints.empty() &&
         checkpoints.rbegin()->first > step;
}

std::vector<std::string> Catalog::forget_missing(const Files& listing) {
  std::vector<std::string> lost;
  std::erase_if(checkpoints, [&](const auto& entry) {
    const auto is_there = [&](const auto& file) { return holds(listing, file.first, file.second); };
    if (std::ranges::all_of(entry.second.paths(), is_there)) return false;
    lost.push_back(entry.second.folder);
    return true;
  });
  std::erase_if(files, [&](const auto& entry) {
    return !holds(listing, entry.second.path, entry.second.size);
  });
  if (best && !checkpoints.contains(*best)) best.reset();
  return lost;
}

std::optional<int64_t> serial_of(const std::string& file_name) {
  if (file_name.size() <= kStem.size()) return std::nullopt;
  Catalog catalog;
  std::from_chars(file_name.data() + kStem.size() + 1, file_name.data() + file_name.size(),
                  catalog.serial);
  return catalog.file_name() == file_name ? std::optional(catalog.serial) : std::nullopt;
}

std::optional<Catalog> parse_catalog(const std::string& text) {
  try {
    const json object = safetensors::parse_json(text, kDeepest);
    if (object.at("format").get<int>() > kFormat) {
      throw std::runtime_error("a newer dshost wrote to this mirror; use that one");
    }
    Catalog catalog{.serial = object.at("serial"),
                    .run = object.at("run"),
                    .written_ms = object.at("written_ms")};
    object.at("checkpoints").get_to(catalog.checkpoints);
    object.at("files").get_to(catalog.files);
    if (!object.at("best").is_null()) catalog.best = object.at("best").get<int64_t>();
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
    return !serial_of(fs::path(file.first).filename()) || file.second > kLargestCatalog;
  });
  const fs::path local = scratch / "catalogs";
  fs::remove_all(local);
  destination.download(folder, local, wanted);

  std::map<std::string, std::optional<Catalog>> newest;
  for (const auto& [path, size] : wanted) {
    // rclone passes over a file that has gone, but then a newer one has come.
    if (!fs::exists(local / path)) throw std::runtime_error("it changed while it was being read");
    std::optional<Catalog>& held = newest[fs::path(path).parent_path()];
    auto catalog = parse_catalog(read_text(local / path));
    if (catalog && (!held || catalog->serial > held->serial)) held = std::move(catalog);
  }
  return newest;
}

}  // namespace dshost::ckpt
