#include "event_file.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <bit>
#include <boost/crc.hpp>
#include <cerrno>
#include <fstream>

#include "events.hpp"

namespace dshost::tensorboard {
namespace {

static_assert(std::endian::native == std::endian::little);

// A record is its length, the checksum of that, the event, and the checksum of that.
constexpr uint64_t kFraming = sizeof(uint64_t) + 2 * sizeof(uint32_t);

using Crc32c = boost::crc_optimal<32, 0x1EDC6F41, 0xFFFFFFFF, 0xFFFFFFFF, true, true>;

uint32_t checksum_of(std::string_view bytes) {
  Crc32c crc;
  crc.process_bytes(bytes.data(), bytes.size());
  return std::rotr(static_cast<uint32_t>(crc.checksum()), 15) + 0xA282EAD8;
}

template <class Number>
std::string_view bytes_of(const Number& number) {
  return {reinterpret_cast<const char*>(&number), sizeof number};
}

bool read_checked(std::istream& file, char* data, uint64_t length) {
  uint32_t checksum = 0;
  file.read(data, static_cast<std::streamsize>(length));
  file.read(reinterpret_cast<char*>(&checksum), sizeof checksum);
  return file && checksum == checksum_of({data, length});
}

}  // namespace

EventFile::~EventFile() {
  if (descriptor_ >= 0) ::close(descriptor_);
}

void EventFile::add(std::string_view event) {
  const uint64_t length = event.size();
  for (const std::string_view part : {bytes_of(length), event}) {
    held_.append(part).append(bytes_of(checksum_of(part)));
  }
}

std::error_code EventFile::flush() {
  std::error_code error;
  if (descriptor_ < 0) {
    std::filesystem::create_directories(path_.parent_path(), error);
    if (error) return error;
    descriptor_ = ::open(path_.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666);
    if (descriptor_ < 0) return {errno, std::generic_category()};
  }
  while (!held_.empty()) {
    const ssize_t count = ::write(descriptor_, held_.data(), held_.size());
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) return {errno, std::generic_category()};
    held_.erase(0, count);
    written_ += count;
  }
  return {};
}

uint64_t length_through_step(const std::filesystem::path& path, int64_t step) {
  const uint64_t size = std::filesystem::file_size(path);
  std::ifstream file(path, std::ios::binary);
  if (!file) throw std::system_error(errno, std::generic_category(), path);
  uint64_t kept = 0;
  uint64_t length = 0;
  std::string event;
  while (read_checked(file, reinterpret_cast<char*>(&length), sizeof length) && length < size) {
    event.resize(length);
    if (!read_checked(file, event.data(), length) || step_of_event(event) > step) break;
    kept += kFraming + length;
  }
  return kept;
}

}  // namespace dshost::tensorboard
