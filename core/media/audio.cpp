#include <sndfile.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <memory>

#include "core/media/encode.hpp"

namespace dshost::media {
namespace {

constexpr int64_t kMostChannels = 8;
constexpr int64_t kMostSamples = int64_t{1} << 27;
constexpr int32_t kHighestRate = 768'000;

// What libsndfile writes to in place of a file.
struct MemoryFile {
  static MemoryFile& of(void* self) { return *static_cast<MemoryFile*>(self); }

  static sf_count_t length(void* self) { return std::ssize(of(self).bytes); }
  static sf_count_t tell(void* self) { return of(self).position; }

  static sf_count_t seek(sf_count_t offset, int whence, void* self) {
    if (whence != SEEK_SET) offset += whence == SEEK_CUR ? tell(self) : length(self);
    return of(self).position = offset;
  }

  static sf_count_t write(const void* data, sf_count_t count, void* self) {
    MemoryFile& file = of(self);
    file.bytes.resize(std::max(length(self), file.position + count));
    std::copy_n(static_cast<const uint8_t*>(data), count, file.bytes.begin() + file.position);
    file.position += count;
    return count;
  }

  std::vector<uint8_t> bytes;
  sf_count_t position = 0;
};

std::vector<int16_t> interleave(const Array& samples, int64_t channels, int64_t frames) {
  std::vector<int16_t> mixed(channels * frames);
  samples.visit([&](auto values) {
    for (int64_t i = 0; i < channels * frames; ++i) {
      const double value = values[i];
      const double level = std::isnan(value) ? 0 : std::clamp(value, -1.0, 1.0);
      mixed[i % frames * channels + i / frames] = static_cast<int16_t>(std::lround(level * 32767));
    }
  });
  return mixed;
}

}  // namespace

void check_audio(const Array& samples, int32_t sample_rate) {
  const std::vector<int64_t>& shape = samples.shape;
  if (shape.empty() || shape.size() > 2 || (shape.size() == 2 && shape[0] > kMostChannels)) {
    throw samples.misshapen(
        "audio is one clip, [frames] or [channels, frames], of up to 8 channels");
  }
  if (samples.elements() == 0) throw samples.misshapen("audio cannot be empty");
  if (samples.elements() > kMostSamples) {
    throw samples.misshapen("the limit is 2^27 samples; log a part of it");
  }
  if (samples.type == DSH_ARRAY_U8) {
    throw std::invalid_argument("it holds bytes; convert them to real numbers from -1 to 1");
  }
  if (sample_rate < 1 || sample_rate > kHighestRate) {
    throw std::invalid_argument("its sample rate is " + std::to_string(sample_rate) +
                                ", but must be from 1 to 768000 Hz");
  }
}

Item encode_audio(const Array& samples, int32_t sample_rate) {
  Item item{.kind = DSH_MEDIA_AUDIO,
            .channels = static_cast<int32_t>(samples.shape.size() == 2 ? samples.shape[0] : 1),
            .sample_rate = sample_rate,
            .frames = samples.shape.back()};
  const std::vector<int16_t> mixed = interleave(samples, item.channels, item.frames);

  MemoryFile memory;
  SF_VIRTUAL_IO io{.get_filelen = MemoryFile::length,
                   .seek = MemoryFile::seek,
                   .write = MemoryFile::write,
                   .tell = MemoryFile::tell};
  SF_INFO info{.samplerate = sample_rate,
               .channels = item.channels,
               .format = int{SF_FORMAT_WAV} | int{SF_FORMAT_PCM_16}};
  std::unique_ptr<SNDFILE, decltype(&sf_close)> file(
      sf_open_virtual(&io, SFM_WRITE, &info, &memory), sf_close);
  if (!file || sf_writef_short(file.get(), mixed.data(), item.frames) != item.frames) {
    throw std::runtime_error(std::string("libsndfile: ") + sf_strerror(file.get()));
  }
  file.reset();  // completes the header
  item.data = std::move(memory.bytes);
  return item;
}

}  // namespace dshost::media
