// From numbers to an item's contents. Each check needs only the shape, and throws
// std::invalid_argument with the rule that it breaks.
#pragma once

#include "core/media/array.hpp"
#include "core/media/item.hpp"

namespace dshost::media {

void check_image(const Array& pixels);
Item encode_image(const Array& pixels);

void check_audio(const Array& samples, int32_t sample_rate);
Item encode_audio(const Array& samples, int32_t sample_rate);

Item encode_histogram(const Array& values);

}  // namespace dshost::media
