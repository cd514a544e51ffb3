// Each backend's FFI handlers.
#pragma once

#include "common/buffers.h"

namespace deepnorm {

Handlers CpuHandlers();
Handlers AscendOffloadHandlers();   // For the CPU platform.
Handlers AscendResidentHandlers();  // For a PJRT plugin's platform.
Handlers CudaHandlers();

}  // namespace deepnorm
