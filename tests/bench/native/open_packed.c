/* Opens a packed model, and ends at once: open_packed FOLDER */
#include <dshost/infer.h>
#include <unistd.h>

int main(int count, char** words) {
  dsh_predictor* predictor = NULL;
  _exit(count == 2 ? dshost_open(words[1], NULL, &predictor) : 2);
}
