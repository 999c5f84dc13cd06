// Loads LibTorch, reads a packed model's weights, and ends at once: open_bare FOLDER
#include <unistd.h>

#include "weights.hpp"

int main(int /*count*/, char** words) try {
  ::_exit(read_weights(words[1]).empty() ? 1 : 0);
} catch (const std::exception&) {
  return 1;
}
