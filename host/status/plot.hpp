// A metric's curve in a few lines of text.
#pragma once

#include "host/status/history.hpp"

namespace dshost::host::status {

// In Braille dots if the locale is UTF-8, and else in ASCII. Steps at which the value was not
// finite are marked on the axis. Empty unless the points span several steps.
std::string plot(const std::string& title, const std::vector<Point>& points);

}  // namespace dshost::host::status
