# What every package leaves to the system: glibc, which must match the loader, and the C++ runtime,
# which must be no older than the compiler of any plugin.
set(DSHOST_SYSTEM_LIBRARIES "^(ld-linux|lib(c|m|mvec|dl|rt|pthread|resolv|util|gcc_s|stdc[+][+])[.]so)")
