#include "idx_file.hpp"

#include <endian.h>
#include <zlib.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <memory>
#include <stdexcept>

namespace fashion_mnist {
namespace {

constexpr uint32_t kUnsignedBytes = 0x0800;  // the magic number, less the count of dimensions
constexpr uint32_t kMostSamples = 2'000'000;

class IdxFile {
 public:
  IdxFile(const std::filesystem::path& directory, const std::string& name)
      : path_(directory / name) {
    if (!exists(path_)) path_ += ".gz";
    file_.reset(gzopen(path_.c_str(), "rb"));
    if (!file_) {
      fail(std::string(std::strerror(errno)) +
           "; install dataset-fashion-mnist, or name a folder with --model.data");
    }
  }

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }

  // The samples, each of which must have this shape.
  std::vector<uint8_t> read_samples(const std::vector<uint32_t>& shape) {
    if (read_number() != kUnsignedBytes + 1 + shape.size()) {
      fail("is not an IDX file of bytes in " + std::to_string(1 + shape.size()) + " dimensions");
    }
    size_t bytes = read_number();
    if (bytes == 0 || bytes > kMostSamples) {
      fail("has " + std::to_string(bytes) + " samples, not 1 to " + std::to_string(kMostSamples));
    }
    for (const uint32_t side : shape) {
      if (read_number() != side) fail("does not hold images of 28 by 28 pixels");
      bytes *= side;
    }
    std::vector<uint8_t> samples(bytes);
    read(samples.data(), bytes);

    // Reading to the end also makes zlib compare its checksum.
    const bool ended = gzgetc(file_.get()) == -1;
    check_stream();
    if (!ended) fail("holds more than its header says");
    return samples;
  }

  [[noreturn]] void fail(const std::string& fault) const {
    throw std::runtime_error(path_.string() + ": " + fault);
  }

 private:
  uint32_t read_number() {
    uint32_t number = 0;
    read(&number, sizeof number);
    return be32toh(number);
  }

  void read(void* target, size_t bytes) {
    const size_t got = gzfread(target, 1, bytes, file_.get());
    check_stream();
    if (got != bytes) fail("is truncated");
  }

  void check_stream() const {
    int code = Z_OK;
    const char* message = gzerror(file_.get(), &code);  // it begins with the path
    if (code == Z_BUF_ERROR) fail("is truncated");
    if (code != Z_OK) throw std::runtime_error(message);
  }

  std::filesystem::path path_;
  std::unique_ptr<gzFile_s, decltype(&gzclose)> file_{nullptr, gzclose};
};

}  // namespace

Examples read_examples(const std::filesystem::path& directory, const std::string& stem) {
  IdxFile images(directory, stem + "-images-idx3-ubyte");
  IdxFile labels(directory, stem + "-labels-idx1-ubyte");
  Examples examples{
      images.read_samples({kSide, kSide}), labels.read_samples({}), {images.path(), labels.path()}};

  const size_t count = examples.pixels.size() / kPixels;
  if (examples.labels.size() != count) {
    labels.fail("has " + std::to_string(examples.labels.size()) + " labels for " +
                std::to_string(count) + " images");
  }
  const uint8_t highest = *std::ranges::max_element(examples.labels);
  if (highest >= kClasses) labels.fail("has the label " + std::to_string(highest) + ", beyond 9");
  return examples;
}

}  // namespace fashion_mnist
