# shellcheck shell=bash
# For scripts that build and test the project a second time, beside the main build.

# configure_like MAIN_BUILD_DIR BUILD_DIR NAMES CMAKE_ARGS...
# Takes from the main build its compiler cache, and the variables that match the pattern NAMES.
configure_like() {
  local main=$1 build=$2 names="CMAKE_(C|CXX)_COMPILER_LAUNCHER|$3" inherited
  if [[ ! -f $main/CMakeCache.txt ]]; then
    echo "$0: $main is not a build folder; run ./dev build first" >&2
    exit 2
  fi
  mapfile -t inherited < <(sed -nE "s/^($names):/-D&/p" "$main/CMakeCache.txt")
  cmake -G Ninja -S "$(dirname "${BASH_SOURCE[0]}")/.." -B "$build" "${inherited[@]}" "${@:4}"
}

# run_quick_tests BUILD_DIR CTEST_ARGS...
run_quick_tests() {
  env -u DSHOST_FULL_TESTS \
    ctest --parallel "$(nproc)" --output-on-failure --no-tests=error --test-dir "$@"
}
