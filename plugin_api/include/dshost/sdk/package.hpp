// Reads the .pt2 file of an exported model, which is a zip archive. Needs libzip, and no LibTorch.
#pragma once

#include <zip.h>

#include <algorithm>
#include <cstddef>
#include <dshost/sdk/host.hpp>
#include <filesystem>
#include <memory>
#include <nlohmann/json.hpp>
#include <span>
#include <string>
#include <utility>

namespace dshost {

// Every failure is a UsageError that names the file. Whatever is read is checked against its CRC.
class Package {
 public:
  static constexpr int kFormat = 1;
  static constexpr size_t kMaxDescriptionBytes = size_t{64} << 20;

  explicit Package(std::filesystem::path path) : path_(std::move(path)) {
    std::error_code missing;
    if (!std::filesystem::is_regular_file(path_, missing)) {
      refuse("cannot be read: " + (missing ? missing.message() : "it is not a file"));
    }
    int code = 0;
    archive_.reset(zip_open(path_.c_str(), ZIP_RDONLY, &code));
    if (archive_) return;
    zip_error_t error;
    zip_error_init_with_code(&error, code);
    const std::string cause = zip_error_strerror(&error);
    zip_error_fini(&error);
    if (code == ZIP_ER_OPEN) refuse("cannot be read: " + cause);
    refuse_damaged(cause);
  }

  // What dshost-export says of the model. dshost/export/package.py writes it.
  [[nodiscard]] nlohmann::json description() const {
    const std::string entry = "archive/extra/dshost.json";
    if (zip_name_locate(archive_.get(), entry.c_str(), 0) < 0) {
      refuse(
          "was not written by dshost-export, so it holds no training step; export the model with "
          "dshost-export");
    }
    if (size(entry) > kMaxDescriptionBytes) refuse_damaged("its description exceeds 64 MiB");
    auto parsed = nlohmann::json::parse(read(entry), nullptr, /*allow_exceptions=*/false);
    if (!parsed.is_object()) refuse_damaged("its description is not a JSON object");
    if (parsed["format"] != kFormat) {
      refuse("was written by another release of dshost-export; export it again with this one");
    }
    return parsed;
  }

  [[nodiscard]] size_t size(const std::string& entry) const {
    zip_stat_t status;
    if (zip_stat(archive_.get(), entry.c_str(), 0, &status) != 0) refuse_entry(entry);
    return status.size;
  }

  // The entry must be exactly as long as `target`.
  void read(const std::string& entry, std::span<std::byte> target) const {
    if (size(entry) != target.size()) refuse_damaged(entry + " has the wrong size");
    const std::unique_ptr<zip_file_t, int (*)(zip_file_t*)> file(
        zip_fopen(archive_.get(), entry.c_str(), 0), zip_fclose);
    if (!file) refuse_entry(entry);
    // libzip compares the CRC only when it is asked for more than there is.
    std::byte beyond{};
    if (std::cmp_not_equal(zip_fread(file.get(), target.data(), target.size()), target.size()) ||
        zip_fread(file.get(), &beyond, 1) != 0) {
      refuse_damaged(entry + ": " + zip_file_strerror(file.get()));
    }
  }

  [[nodiscard]] std::string read(const std::string& entry) const {
    std::string bytes(size(entry), '\0');
    read(entry, std::as_writable_bytes(std::span(bytes)));
    return bytes;
  }

  // `problem` completes the sentence "FILE ...".
  [[noreturn]] void refuse(const std::string& problem) const {
    throw UsageError(path_.string() + " " + problem);
  }

  [[noreturn]] void refuse_damaged(const std::string& cause) const {
    refuse("is damaged (" + cause + "); copy or export it again");
  }

 private:
  [[noreturn]] void refuse_entry(const std::string& entry) const {
    refuse_damaged(entry + ": " + zip_strerror(archive_.get()));
  }

  std::filesystem::path path_;
  std::unique_ptr<zip_t, void (*)(zip_t*)> archive_{nullptr, zip_discard};
};

}  // namespace dshost
