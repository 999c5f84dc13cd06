// The plugins that the host names, as defaults and in advice. What a plugin needs of the host is in
// its manifest.
#pragma once

namespace dshost::host {

inline constexpr const char* kCpuAccelerator = "cpu";
inline constexpr const char* kGpuAccelerator = "cuda";
inline constexpr const char* kOneRankStrategy = "single";
inline constexpr const char* kParallelStrategy = "ddp";
inline constexpr const char* kCheckpointCallback = "ckpt";
inline constexpr const char* kProgressCallback = "progress";
inline constexpr const char* kLoggerCallback = "logger";
inline constexpr const char* kPackageRunner = "exported";

}  // namespace dshost::host
