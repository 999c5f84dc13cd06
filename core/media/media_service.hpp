// Stands behind the dsh_media service: checks what plugins log, and encodes it.
#pragma once

#include <dshost/media.h>

#include "core/media/media_router.hpp"
#include "core/run/service.hpp"

namespace dshost {

class MediaService {
 public:
  // Offers the service, so that a plugin's constructor can find it.
  MediaService(MediaRouter& router, Host host, Services& services);

 private:
  using Table = Service<dsh_media, MediaService>;

  // Runs `check` in any case, and `encode` only if the result will be kept.
  void log(int32_t kind, int32_t from, const char* name, const std::function<void()>& check,
           const std::function<media::Item()>& encode);

  void log_text(int32_t from, const char* name, const char* text, uint64_t length);
  void log_image(int32_t from, const char* name, const dsh_array* pixels);
  void log_audio(int32_t from, const char* name, const dsh_array* samples, int32_t sample_rate);
  void log_histogram(int32_t from, const char* name, const dsh_array* values);
  void log_scalar(int32_t from, const char* name, double value);

  MediaRouter* router_;
  Table table_;
};

}  // namespace dshost
