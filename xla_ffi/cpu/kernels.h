// The entry points of one instruction set. The build defines DEEPNORM_ISA as its name.
#pragma once

#include "cpu/dispatch.h"

namespace deepnorm::cpu::DEEPNORM_ISA {

ForwardKernel RunForward;
BackwardKernel RunBackward;
RowMeansKernel RunRowMeans;
ColumnsKernel RunBackwardColumns;

}  // namespace deepnorm::cpu::DEEPNORM_ISA
