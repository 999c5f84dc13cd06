# What every package leaves to the system: glibc, which must match the loader; the C++ runtime, which
# must be no older than the compiler of any plugin; and libcurl, OpenSSL and zlib, which need the
# system's security updates and its certificates.
set(DSHOST_SYSTEM_LIBRARIES
  "^(ld-linux|lib(c|m|mvec|dl|rt|pthread|resolv|util|gcc_s|stdc[+][+]|curl|crypto|ssl|z)[.]so)")
