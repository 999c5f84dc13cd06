#include "functions.hpp"

namespace cpu::DSHOST_ISA {

extern const Kernels kKernels{.name = DSHOST_ISA_NAME,
                              .lanes = kLanes,
                              .multiply = multiply,
                              .dot = dot,
                              .attention_scratch = attention_scratch,
                              .attend = attend,
                              .attend_backward = attend_backward,
                              .gelu = gelu,
                              .gelu_backward = gelu_backward,
                              .adam = adam,
                              .normalise = normalise,
                              .normalise_backward = normalise_backward,
                              .pool = pool,
                              .pool_backward = pool_backward};

}  // namespace cpu::DSHOST_ISA
