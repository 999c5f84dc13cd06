#include "host/commands.hpp"

int main(int argc, char** argv) {
  const dshost::host::StopSignals signals;
  return dshost::host::run_command(argv[0], {argv + 1, argv + argc}, signals);
}
