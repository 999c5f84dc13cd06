#pragma once

#include <functional>
#include <map>
#include <string>

namespace dshost {

// What dsh_host::get_service answers from, by id. The core fills it.
using Services = std::map<std::string, const void*, std::less<>>;

}  // namespace dshost
