#include "cpu/kernels.h"

namespace deepnorm::cpu::DEEPNORM_ISA {

const Kernels kKernels{DEEPNORM_ISA_NAME, RunForward, RunBackward, RunRowMeans, RunBackwardColumns};

}  // namespace deepnorm::cpu::DEEPNORM_ISA
