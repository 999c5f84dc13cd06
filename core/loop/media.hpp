// Stands behind the dsh_media service: checks what plugins log, and encodes it.
#pragma once

#include <dshost/media.h>

#include "core/loop/media_router.hpp"
#include "core/loop/service.hpp"

namespace dshost {

class Media {
 public:
  // Offers the service, so that a plugin's constructor can find it.
  explicit Media(const Job& job);

  // Collective. Call it once the plugins are created, and before the first event.
  void connect(Context& context) { router_.connect(context); }

 private:
  using MediaService = Service<dsh_media, Media>;

  // Runs `check` in any case, and `encode` only if the result will be kept.
  void log(int32_t kind, int32_t from, const char* name, const std::function<void()>& check,
           const std::function<media::Item()>& encode);

  void log_text(int32_t from, const char* name, const char* text, uint64_t length);
  void log_image(int32_t from, const char* name, const dsh_array* pixels);
  void log_audio(int32_t from, const char* name, const dsh_array* samples, int32_t sample_rate);
  void log_histogram(int32_t from, const char* name, const dsh_array* values);
  void log_scalar(int32_t from, const char* name, double value);

  MediaRouter router_;
  MediaService service_;
};

}  // namespace dshost
