// What the host alone keeps in a run directory, beside the files of dshost/sdk/run_layout.hpp.
#pragma once

namespace dshost::host {

inline constexpr const char* kSiteRecordFile = "site-defaults.json";  // see site_record.hpp
inline constexpr const char* kCommandFile = ".command";               // see earlier_run.hpp
inline constexpr const char* kBeginningsFile = ".job";                // see starting_point.hpp
inline constexpr const char* kInvocationFile = "invocation.json";     // in logs; see invocation.hpp

// Stands for a secret among the recorded arguments of a user's script.
inline constexpr const char* kHiddenSecret = "SECRET";

}  // namespace dshost::host
