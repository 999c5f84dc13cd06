// What the host alone keeps in a run directory, beside the files of dshost/sdk/run_layout.hpp.
#pragma once

namespace dshost::host {

inline constexpr const char* kSiteRecordFile = "site-defaults.json";  // see site_record.hpp
inline constexpr const char* kCommandFile = ".command";               // see earlier_run.hpp
inline constexpr const char* kBeginningsFile = ".job";                // see starting_point.hpp

}  // namespace dshost::host
