// How `dshost check` tells the inspector what to inspect: by these environment variables.
#pragma once

namespace dshost::inspection {

inline constexpr const char* kLibrary = "DSHOST_CHECK_LIBRARY";
// The ids of the interfaces that it must offer, with a space after each.
inline constexpr const char* kRequired = "DSHOST_CHECK_REQUIRED";
// "yes" if its tables may be longer than this dshost's headers define.
inline constexpr const char* kLaterHeaders = "DSHOST_CHECK_LATER_HEADERS";
// A file that appears once `create` has succeeded. It gets a line for each fault, then kDone.
inline constexpr const char* kFindings = "DSHOST_CHECK_FINDINGS";

inline constexpr const char* kDone = "done";

}  // namespace dshost::inspection
